"""The glue for GEMMs that want an expert's rows side by side: a counting sort that quantises."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from benchmarks.peers.glue import Quantized, take_over
from fi_compat.kernels.common.language import power_of_two, quantize
from fi_compat.spec import parts, round_up

_APART = tl.constexpr(32)
"""Counters in one cache line would wait for each other."""
_PAIRS, _BLOCKS = tl.constexpr(128), tl.constexpr(8)


class Order(NamedTuple):
    rows: torch.Tensor
    """Of each pair, or -1."""
    starts: torch.Tensor
    """Of each expert, and of what would come next."""
    ends: torch.Tensor


def by_expert(shape, x, ids, alignment):
    """Return a row of `x` for each local pair, and their order. An expert starts at `alignment`."""
    pairs, local = ids.numel(), shape.local
    length = round_up(pairs + min(pairs, local) * (alignment - 1), max(alignment, 4))
    result, ranks = Quantized.empty(length, shape.hidden, True), torch.empty_like(ids)
    order = Order(torch.empty_like(ids), ids.new_empty(local + 1), ids.new_empty(local))
    counts = ids.new_zeros(local * _APART.value)
    _count[parts(pairs, _PAIRS.value),](ids, pairs, counts, ranks, local, launch_pdl=True)
    _lay_out[1,](counts, alignment, *order[1:], local, power_of_two(local), launch_pdl=True)
    _copy[x.numel() // (128 * _BLOCKS.value),](
        *(x, ids, ranks, order.starts, order.rows, *result, length),
        *(shape.top_k, local, shape.hidden),
        num_warps=2,
        launch_pdl=True,
    )
    return result, order


@triton.jit(do_not_specialize=["pairs"])
def _count(ids, pairs, counts, ranks, LOCAL: tl.constexpr):
    pair = _PAIRS * tl.program_id(0) + tl.arange(0, _PAIRS)
    take_over()
    expert = tl.load(ids + pair, pair < pairs, LOCAL)
    before = tl.atomic_add(counts + _APART * expert, 1, expert < LOCAL, sem="relaxed")
    tl.store(ranks + pair, tl.where(expert < LOCAL, before, -1), pair < pairs)


@triton.jit(do_not_specialize=["alignment"])
def _lay_out(counts, alignment, starts, ends, LOCAL: tl.constexpr, WIDE: tl.constexpr):
    expert = tl.arange(0, WIDE)
    take_over()
    count = tl.load(counts + _APART * expert, expert < LOCAL, 0)
    room = tl.cdiv(count, alignment) * alignment
    after = tl.cumsum(room, 0)
    tl.store(starts, 0)
    tl.store(starts + 1 + expert, after, expert < LOCAL)
    tl.store(ends + expert, after - room + count, expert < LOCAL)


@triton.jit(do_not_specialize=["length"])
def _copy(
    x, ids, ranks, starts, rows, values, scales, length,
    K: tl.constexpr, LOCAL: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = HIDDEN // (128 * _BLOCKS)
    token, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    block = _BLOCKS * part + tl.arange(0, _BLOCKS)
    column = 128 * block[:, None] + tl.arange(0, 128)
    take_over()
    targets = ()  # Found first: a load that follows a store would wait for it.
    for place in tl.static_range(K):
        expert, rank = tl.load(ids + token * K + place), tl.load(ranks + token * K + place)
        targets += (tl.load(starts + expert, expert < LOCAL, 0) + rank,)
    rounded, steps = quantize(tl.load(x + token * HIDDEN + column).to(tl.float32), 1)
    for place in tl.static_range(K):
        row = targets[place]
        tl.store(rows + token * K + place, row, part == 0)
        tl.store(values + row.to(tl.int64) * HIDDEN + column, rounded, row >= 0)
        tl.store(scales + block * length + row, steps, row >= 0)
