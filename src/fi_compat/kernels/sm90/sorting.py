"""Writes each pair's input in FP8, in the order of the queues, so the GEMM need not gather it."""

import triton.language as tl

from fi_compat.kernels.common.finalize import ID_BITS, ID_MASK
from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    int64,
    kernel,
    let_next_start,
    quantize,
    scale_for,
    wait_for_previous,
)
from fi_compat.kernels.common.pointers import FP8, load_halves, typed


@kernel("apart", "x", "x_type", "x_scale", "x_scale_step", "x_scale_stride", "scales", "pairs")
def sort_rows(
    ids: Value,
    counts: Value,
    apart: Value,
    x: int64,
    x_type: Value,
    x_scale: int64,
    x_scale_step: Value,
    x_scale_stride: Value,
    rows: Value,
    scales: Value,
    pairs: Value,
    K: constexpr,
    K_WIDE: constexpr,
    LOCAL_WIDE: constexpr,
    HIDDEN: constexpr,
    BLOCKS_WIDE: constexpr,
    PITCH: constexpr,
    BY_TOKEN: constexpr,
    OVERLAP: constexpr,
) -> None:
    """A program reads one token, whose ids have each pair's place in its queue above ID_BITS.

    `rows` are PITCH apart, and `scales` is [HIDDEN / 128, pairs]. With BY_TOKEN it is [tokens],
    and is left alone for input that is already in FP8.
    """
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)
    token, places = tl.program_id(0).to(tl.int64), tl.arange(0, K_WIDE)
    if tl.max(tl.load(ids + token * K + places, places < K, -1)) < 0:
        return
    experts, block = tl.arange(0, LOCAL_WIDE), tl.arange(0, BLOCKS_WIDE)
    queued = tl.load(counts + apart * experts)
    column = block[:, None] * 128 + tl.arange(0, 128)[None, :]
    at, has_column, has_block = token * HIDDEN + column, column < HIDDEN, block < HIDDEN // 128

    of_blocks = tl.zeros((BLOCKS_WIDE,), tl.float32)
    if x_type == FP8:
        values = tl.load(typed(x, tl.float8e4nv, 16) + at, has_column, 0.0)
        if not BY_TOKEN:
            of_token = typed(x_scale, tl.float32) + token * x_scale_stride
            of_blocks = tl.load(of_token + block.to(tl.int64) * x_scale_step, has_block, 0.0)
    else:
        floats = load_halves(x, x_type, at, has_column, 0.0, 16)
        if BY_TOKEN:
            scale = scale_for(tl.max(tl.abs(floats)))
            tl.store(scales + token, scale)
            values = (floats * (1 / scale)).to(tl.float8e4nv)
        else:
            values, of_blocks = quantize(floats, 1)

    for place in range(K):
        choice = tl.load(ids + token * K + place)
        if choice >= 0:
            is_earlier = experts < choice & ID_MASK
            row = (tl.sum(tl.where(is_earlier, queued, 0)) + (choice >> ID_BITS)).to(tl.int64)
            tl.store(rows + row * PITCH + column, values, has_column)
            if not BY_TOKEN:
                tl.store(scales + block.to(tl.int64) * pairs + row, of_blocks, has_block)
