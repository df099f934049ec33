"""Causal attention over a paged cache, in PyTorch, for the stand-ins of compiled kernels."""

import torch


def attend(query, keys, values, pages, lengths, starts, scale):
    """`keys` and `values` are [pages, tokens in a page, heads, head size].

    Request i owns `pages[i]`, has `lengths[i]` tokens, and its queries start at `starts[i]`.
    """
    output, starts = torch.zeros_like(query), [int(each) for each in starts]
    page_size, repeats = keys.shape[1], query.shape[1] // keys.shape[2]
    for own, length, start, stop in zip(pages, lengths, starts, starts[1:], strict=False):
        if length < stop - start or start == stop:  # Padding.
            continue
        past = torch.arange(int(length))
        where = own[past // page_size].long(), past % page_size
        k, v = (each[where].float().repeat_interleave(repeats, 1) for each in (keys, values))
        scores = scale * torch.einsum("qhd,khd->hqk", query[start:stop].float(), k)
        scores.masked_fill_(past > past[start - stop :, None], -torch.inf)
        output[start:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
    return output


def remember(key, value, keys, values, slots):
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    where = slots[tokens] // keys.shape[1], slots[tokens] % keys.shape[1]
    keys[where], values[where] = key[tokens], value[tokens]
