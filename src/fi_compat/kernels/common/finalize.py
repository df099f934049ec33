"""The last kernel of the grouped paths, which adds up each token's rows of results.

Those rows are written once and read once. With IN_L2 the GEMM asks L2 to keep them, and this kernel
tells L2 to drop them: as far as they fit, they never reach memory.
"""

import triton.language as tl

from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    device_function,
    int64,
    kernel,
    wait_for_previous,
)
from fi_compat.kernels.common.pointers import store_halves

_IN_A_LINE = tl.constexpr(64)
"""bf16 values in a line of the cache."""
ID_BITS = tl.constexpr(10)
"""With SORTED, rows are by expert, and the GEMM has put each one's number above its id's bits."""
ID_MASK = tl.constexpr(2**ID_BITS.value - 1)


@kernel("out", "out_type")
def weighted_sum(
    parts: Value,
    ids: Value,
    weights: Value,
    bias: Value,
    out: int64,
    out_type: Value,
    K: constexpr,
    K_WIDE: constexpr,
    ON_INPUT: constexpr,
    HIDDEN: constexpr,
    WIDTH: constexpr,
    IN_L2: constexpr,
    SORTED: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Sum WIDTH columns of a token, in a fixed order, so that every run gives the same bits."""
    ACROSS: constexpr = (HIDDEN + WIDTH - 1) // WIDTH
    token, first = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS * WIDTH
    column = first + tl.arange(0, WIDTH)
    first_pair = token * K
    if SORTED:  # Otherwise the ids are the router's, for which the GEMMs have already waited.
        wait_for_previous(OVERLAP)
    choices: Value = ()
    for place in tl.static_range(K):
        choices += (tl.load(ids + first_pair + place),)
    if not SORTED:
        wait_for_previous(OVERLAP)

    rows: Value = ()
    for place in tl.static_range(K):  # All loads are under way before the first is needed.
        at = parts + _row(first_pair + place, choices[place], SORTED) * HIDDEN + column
        wanted = column < _if_local(choices[place], HIDDEN)
        rows += (tl.load(at, wanted, 0.0, eviction_policy="evict_first"),)
    total = tl.zeros((WIDTH,), tl.float32)
    for place in tl.static_range(K):
        values = rows[place].to(tl.float32)
        if bias is not None:
            expert = (choices[place] & ID_MASK if SORTED else choices[place]).to(tl.int64)
            wanted = column < _if_local(choices[place], HIDDEN)
            values += tl.load(bias + expert * HIDDEN + column, wanted, 0.0)
        total += values if ON_INPUT else values * tl.load(weights + first_pair + place)
    store_halves(out, out_type, token * HIDDEN + column, total, column < HIDDEN)

    if IN_L2:
        LINES: constexpr = WIDTH // _IN_A_LINE
        line = tl.arange(0, K_WIDE * LINES)
        places, starts = line // LINES, first + line % LINES * _IN_A_LINE
        choice = tl.load(ids + first_pair + places, (places < K) & (starts < HIDDEN), -1)
        tl.debug_barrier()  # Every thread has had its values.
        _discard(parts + _row(first_pair + places, choice, SORTED) * HIDDEN + starts, choice >= 0)


@device_function
def _row(pair: Value, choice: Value, SORTED: constexpr) -> Value:
    return (choice >> ID_BITS).to(tl.int64) if SORTED else pair


@device_function
def _if_local(expert: Value, SIZE: constexpr) -> Value:
    return tl.where(expert >= 0, SIZE, 0)


@device_function
def _discard(lines: Value, mask: Value) -> None:
    """Drop these lines from L2 without writing them back. What they hold is then undefined."""
    instruction: constexpr = (
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p discard.global.L2 [$1], 128; } // $0"
    )
    operands = lines, mask.to(tl.int32)
    tl.inline_asm_elementwise(instruction, "=r,l,r", operands, tl.int32, False, 1)
