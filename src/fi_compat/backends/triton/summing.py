"""The last kernel of the grouped paths, which adds up each token's rows of results.

Those rows are written once and read once. So the GEMM asks L2 to keep them, and this kernel tells
L2 to drop them: as far as they fit, they never reach memory.
"""

import triton.language as tl

from fi_compat.backends.triton.language import (
    Value,
    constexpr,
    device_function,
    int64,
    kernel,
    wait_for_previous,
)
from fi_compat.backends.triton.untyped import store_halves

_IN_A_LINE = tl.constexpr(64)
"""bf16 values in a line of the cache."""


@kernel("tokens", "out", "out_type")
def weighted_sum(
    parts: Value,
    ids: Value,
    weights: Value,
    bias: Value,
    progress: Value,
    tokens: Value,
    out: int64,
    out_type: Value,
    K: constexpr,
    K_WIDE: constexpr,
    ON_INPUT: constexpr,
    HIDDEN: constexpr,
    ROWS: constexpr,
    WIDTH: constexpr,
    DISCARD: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Sum WIDTH columns of ROWS tokens, in a fixed order, so that every run gives the same bits.

    With `progress` it runs beside the kernel in hopper.py, and waits only for its own columns.
    """
    stripe, first = tl.program_id(1), tl.program_id(0) * ROWS
    if progress is None:
        ACROSS: constexpr = (HIDDEN + WIDTH - 1) // WIDTH
        stripe, first = tl.program_id(0) % ACROSS, tl.program_id(0) // ACROSS * ROWS
    token = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = stripe * WIDTH + tl.arange(0, WIDTH)[None, :]
    experts: Value = ()
    for place in tl.static_range(K):  # The GEMMs have already waited for the router.
        experts += (tl.load(ids + token * K + place, token < tokens, -1),)
    if progress is None or (stripe + 1) * WIDTH >= HIDDEN:
        wait_for_previous(OVERLAP)
    else:
        wanted_halves = 2 * tl.load(progress, volatile=True)
        while tl.atomic_add(progress + 4 + stripe, 0, sem="acquire") < wanted_halves:
            tl.inline_asm_elementwise("nanosleep.u32 500; // $0", "=r", [], tl.int32, False, 1)

    rows: Value = ()
    for place in tl.static_range(K):  # All loads are under way before the first is needed.
        at = parts + (token * K + place) * HIDDEN + column
        wanted = (experts[place] >= 0) & (column < HIDDEN)
        rows += (tl.load(at, wanted, 0.0, eviction_policy="evict_first"),)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for place in tl.static_range(K):
        pair, wanted = token * K + place, (experts[place] >= 0) & (column < HIDDEN)
        values = rows[place].to(tl.float32)
        if bias is not None:
            values += tl.load(bias + experts[place].to(tl.int64) * HIDDEN + column, wanted, 0.0)
        total += values if ON_INPUT else values * tl.load(weights + pair, token < tokens, 0.0)
    store_halves(
        out, out_type, token * HIDDEN + column, total, (token < tokens) & (column < HIDDEN)
    )
    if DISCARD:
        _discard(parts, ids, first, tokens, stripe * WIDTH, K, K_WIDE, HIDDEN, ROWS, WIDTH)


@device_function
def _discard(
    parts: Value,
    ids: Value,
    first_token: Value,
    tokens: Value,
    first_column: Value,
    K: constexpr,
    K_WIDE: constexpr,
    HIDDEN: constexpr,
    ROWS: constexpr,
    WIDTH: constexpr,
) -> None:
    """Drop what this program has read from L2, without writing it back."""
    LINES: constexpr = WIDTH // _IN_A_LINE
    line = tl.arange(0, ROWS * K_WIDE * LINES)
    pair = first_token.to(tl.int64) * K + line // LINES
    column = first_column + line % LINES * _IN_A_LINE
    is_ours = (line < ROWS * K * LINES) & (pair < tokens * K) & (column < HIDDEN)
    wanted = (tl.load(ids + pair, is_ours, -1) >= 0).to(tl.int32)
    tl.debug_barrier()  # Every thread has had its values.
    instruction: constexpr = (
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p discard.global.L2 [$1], 128; } // $0"
    )
    at = parts + pair * HIDDEN + column
    tl.inline_asm_elementwise(instruction, "=r,l,r", [at, wanted], tl.int32, False, 1)
