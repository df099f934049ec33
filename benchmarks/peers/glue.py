"""What a peer's two GEMMs need around them: quantised input, SwiGLU, and the weighted sum.

It uses the devices of our own kernels: each one starts before the last ends, and skips the
pairs of other ranks. `rows` gives each pair's row where those are sorted by expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fi_compat.kernels.common.language import let_next_start, swiglu, wait_for_previous
from fi_compat.kernels.common.language import quantize as to_fp8
from fi_compat.spec import parts

_BLOCKS, _SUM_WIDTH = 16, 1024


class Quantized(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor
    """[rows, blocks], and the other way round for sorted rows."""

    @classmethod
    def empty(cls, length, width, is_sorted):
        blocks = width // 128
        scales = torch.empty((blocks, length) if is_sorted else (length, blocks))
        return cls(torch.empty((length, width), dtype=torch.float8_e4m3fn), scales)


@triton.jit
def take_over(OVERLAP: tl.constexpr = True):
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)


def quantize(x, overlap=True):
    return _quantized(x, x.shape[1], None, 0, None, overlap)


def activate(shape, both, ids, rows=None, overlap=True):
    return _quantized(both, shape.inner, ids, shape.local, rows, overlap, shape.activation.limit)


def _quantized(source, width, ids, local, rows, overlap, limit=None):
    result = Quantized.empty(len(source), width, rows is not None)
    blocks = (len(source) if ids is None else ids.numel()) * (width // 128)
    _quantize[parts(blocks, _BLOCKS),](
        *(source, ids, rows, *result, blocks, len(source)),
        *(source.shape[1], width, local, _BLOCKS, overlap, limit),
        launch_pdl=overlap,
    )
    return result


@triton.jit(do_not_specialize=["blocks", "length"])
def _quantize(
    source, ids, rows, values, scales, blocks, length,
    SOURCE_WIDTH: tl.constexpr, WIDTH: tl.constexpr, LOCAL: tl.constexpr,
    BLOCKS: tl.constexpr, OVERLAP: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """A source that is twice as wide as the result holds gate and up values."""
    block = BLOCKS * tl.program_id(0) + tl.arange(0, BLOCKS)
    pair, across, wanted = block // (WIDTH // 128), block % (WIDTH // 128), block < blocks
    take_over(OVERLAP)
    row = pair if rows is None else tl.load(rows + pair, wanted, 0)
    if ids is not None:
        wanted &= tl.load(ids + pair, wanted, 0) < LOCAL
    column, wide_row = 128 * across[:, None] + tl.arange(0, 128), row[:, None].to(tl.int64)
    at = source + wide_row * SOURCE_WIDTH + column
    floats = tl.load(at, wanted[:, None], 0.0).to(tl.float32)
    if SOURCE_WIDTH > WIDTH:
        up = tl.load(at + WIDTH, wanted[:, None], 0.0).to(tl.float32)
        if LIMIT is not None:
            floats, up = tl.minimum(floats, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
        floats = swiglu(floats, up)
    rounded, steps = to_fp8(floats, 1)
    tl.store(values + wide_row * WIDTH + column, rounded, wanted[:, None])
    tl.store(scales + (block if rows is None else across * length + row), steps, wanted)


def weighted_sum(shape, results, ids, weights, rows=None):
    out = torch.empty((len(ids), shape.hidden), dtype=results.dtype)
    _weighted_sum[len(ids) * (shape.hidden // _SUM_WIDTH),](
        *(results, ids, weights, rows, out, shape.top_k, shape.local, shape.hidden, _SUM_WIDTH),
        launch_pdl=True,
    )
    return out


@triton.jit
def _weighted_sum(
    results, ids, weights, rows, out,
    K: tl.constexpr, LOCAL: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * WIDTH
    token, column = first // HIDDEN, tl.multiple_of(first % HIDDEN, WIDTH) + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    take_over()
    for place in tl.static_range(K):
        pair = token * K + place
        row = pair if rows is None else tl.load(rows + pair).to(tl.int64)
        result = tl.load(results + row * HIDDEN + column, tl.load(ids + pair) < LOCAL, 0.0)
        total += tl.load(weights + pair) * result.to(tl.float32)
    tl.store(out + token * HIDDEN + column, total)
