"""vLLM's compiled top-k and alignment, which are the fastest that the peers have."""

import torch

from fi_compat.spec import parts


def top_k(shape, logits):
    """Return the renormalised weights and the ids."""
    weights = torch.empty((len(logits), shape.top_k))
    ids, unused = (torch.empty(weights.shape, dtype=torch.int32) for _ in range(2))
    torch.ops._moe_C.topk_softmax(weights, ids, unused, logits, True, None, None)
    return weights, ids


def expert_map(shape):
    places = [*range(shape.local), *[-1] * (shape.experts - shape.local)]
    return torch.tensor(places, dtype=torch.int32) if -1 in places else None


def aligned(shape, ids, rows, places):
    """Return the pairs in tiles of `rows`, each tile's expert, and the padded length."""
    pairs = ids.numel()
    most = pairs + min(pairs, shape.experts) * (rows - 1)
    tables = [torch.empty(size, dtype=torch.int32) for size in (most, parts(most, rows), 1)]
    torch.ops._moe_C.moe_align_block_size(ids, shape.experts, rows, *tables, places, None)
    return tables
