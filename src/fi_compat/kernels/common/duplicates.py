"""Merges the places in which a token names one expert more than once."""

import triton.language as tl

from fi_compat.kernels.common.language import Value, constexpr, kernel


@kernel("tokens")
def merge_duplicates(
    ids: Value,
    weights: Value,
    ids_out: Value,
    weights_out: Value,
    tokens: Value,
    TOP_K: constexpr,
    WIDE: constexpr,
    ROWS: constexpr,
) -> None:
    """The first place gets the sum of the weights, and the others get the id -1."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    place = tl.arange(0, WIDE)[None, :]
    at, inside = row * TOP_K + place, (row < tokens) & (place < TOP_K)
    chosen, weight = tl.load(ids + at, inside, -1), tl.load(weights + at, inside, 0.0)
    same = chosen[:, :, None] == chosen[:, None, :]
    total = tl.sum(tl.where(same, weight[:, None, :], 0.0), 2)
    first = tl.min(tl.where(same, place[:, None, :], WIDE), 2)
    tl.store(ids_out + at, tl.where(first == place, chosen, -1), inside)
    tl.store(weights_out + at, total, inside)
