"""Copies each pair's input into the order of the queues, so that the GEMM need not gather it."""

import triton.language as tl

from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    kernel,
    let_next_start,
    wait_for_previous,
)
from fi_compat.kernels.common.tiles import find_tile

ROWS = 8
"""Pairs that a program copies."""
_BLOCKS_AT_ONCE = tl.constexpr(16)


@kernel("apart", "capacity", "x_scale", "x_scale_step", "x_scale_stride", "pairs")
def sort_rows(
    counts: Value,
    apart: Value,
    queues: Value,
    capacity: Value,
    x: Value,
    x_scale: Value,
    x_scale_step: Value,
    x_scale_stride: Value,
    rows: Value,
    scales: Value,
    pairs: Value,
    K: constexpr,
    LOCAL_WIDE: constexpr,
    HIDDEN: constexpr,
    PITCH: constexpr,
    ROWS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """`rows` are PITCH apart, and `scales` is [HIDDEN / 128, pairs] where blocks have scales."""
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)
    expert, slot = find_tile(tl.program_id(0), counts, apart, LOCAL_WIDE, ROWS)
    if expert == LOCAL_WIDE:
        return
    others, slot = tl.arange(0, LOCAL_WIDE), slot[:, None]
    row = (tl.sum(tl.load(counts + apart * others, others < expert, 0), 0) + slot).to(tl.int64)
    real = slot < tl.load(counts + apart * expert)
    token = (tl.load(queues + expert.to(tl.int64) * capacity + slot, real, 0) // K).to(tl.int64)

    for first in range(0, (HIDDEN + 127) // 128, _BLOCKS_AT_ONCE):
        block = first + tl.arange(0, _BLOCKS_AT_ONCE)[None, :]
        column = first * 128 + tl.arange(0, _BLOCKS_AT_ONCE * 128)[None, :]
        has_block, has_column = real & (block < HIDDEN // 128), real & (column < HIDDEN)
        values = tl.load(x + token * HIDDEN + column, has_column)
        if scales is not None:
            of_blocks = tl.load(x_scale + token * x_scale_stride + block * x_scale_step, has_block)
            tl.store(scales + block.to(tl.int64) * pairs + row, of_blocks, has_block)
        tl.store(rows + row * PITCH + column, values, has_column)
