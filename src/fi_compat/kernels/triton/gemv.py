"""The two GEMMs for a handful of tokens, as matrix-vector products, in every format.

These wait on memory, not arithmetic. So they spread the weights over many small programs, and
leave the activations in bf16. A thread holds whole *runs* of 16 weights, so no data moves between
threads until the end. SCALE_ROWS is as in `grouped_gemm`. In a microscaled format GROUP weights
also share a scale in `groups`. The grid has tokens along TOKEN_AXIS, and strips along the other.
"""

import triton.language as tl

from fi_compat.kernels.common.activation import activated
from fi_compat.kernels.common.dequantizing import decoded_fp4, decoded_scales, scale_place
from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    device_function,
    gate_and_up_rows,
    int64,
    kernel,
    let_next_start,
    load_where,
    shuffled,
    wait_for_previous,
)
from fi_compat.kernels.common.pointers import store_halves


@device_function
def _load_runs(
    w: Value,
    groups: Value,
    expert: Value,
    rows: Value,
    k: Value,
    mask: Value,
    MASKED: constexpr,
    MATRIX: constexpr,
) -> Value:
    """Return the runs from each `k` of the stored `rows`, and their groups' scales."""
    HEIGHT: constexpr = MATRIX[0]
    DEPTH: constexpr = MATRIX[1]
    GROUP: constexpr = MATRIX[2]
    BLOCKED: constexpr = MATRIX[3]
    SWIZZLED: constexpr = MATRIX[4]
    PACKED: constexpr = 8 if w.dtype.element_ty == tl.int32 else 1
    start = expert * (HEIGHT * DEPTH) + (k // 128 * (HEIGHT * 128) + k % 128 if BLOCKED else k)
    at = w + tl.multiple_of(start // PACKED, 16 // PACKED)[:, None, None]
    at += rows[None, :, None] * ((128 if BLOCKED else DEPTH) // PACKED)
    runs = load_where(at + tl.arange(0, 16 // PACKED)[None, None, :], mask[:, None, None], MASKED)
    scales = 1.0
    if groups is not None:
        first = (expert * (HEIGHT * (DEPTH // GROUP)) + 0 * k)[:, None]
        place = scale_place(rows[None, :], k[:, None] // GROUP, DEPTH // GROUP, SWIZZLED)
        scales = decoded_scales(load_where(groups + first + place, mask[:, None], MASKED), GROUP)
    return runs, scales


@device_function
def _dots(runs: Value, vector: Value) -> Value:
    """[runs, rows, 16] by [runs, 16]."""
    weights = decoded_fp4(runs) if runs.dtype == tl.int32 else runs.to(tl.float32)
    return tl.sum(weights * vector[:, None, :], 2)


@device_function
def _runs_of(start: Value, mask: Value, MASKED: constexpr) -> Value:
    """Load 16 values from each `start` in two halves, which leaves a whole run in one thread."""
    at = start[:, None] + tl.arange(0, 8)[None, :]
    halves = tl.join(
        load_where(at, mask[:, None], MASKED), load_where(at + 8, mask[:, None], MASKED)
    )
    return tl.reshape(tl.permute(halves, (0, 2, 1)), (start.shape[0], 16)).to(tl.float32)


@kernel()
def gate_up(
    x: Value,
    w: Value,
    groups: Value,
    gate_scale: Value,
    up_scale: Value,
    scale_stride: Value,
    bias: Value,
    alpha: Value,
    beta: Value,
    limit: Value,
    up_limit: Value,
    ids: Value,
    weights: Value,
    h: Value,
    K: constexpr,
    ON_INPUT: constexpr,
    HIDDEN: constexpr,
    INNER: constexpr,
    SCALE_ROWS: constexpr,
    GROUP: constexpr,
    ACTIVATION: constexpr,
    UP_FIRST: constexpr,
    INTERLEAVED: constexpr,
    SHUFFLE: constexpr,
    BLOCKED: constexpr,
    PLACES: constexpr,
    WIDTH: constexpr,
    RUNS: constexpr,
    TOKEN_AXIS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute WIDTH intermediate values, already weighted, of every PLACESth pair of a token.

    PLACES is how many local pairs to expect. If that is fewer than K, they come first.
    """
    RAGGED: constexpr = HIDDEN % (16 * RUNS) != 0
    GATED: constexpr = ACTIVATION != "ReLU2"
    MATRIX: constexpr = 2 * INNER if GATED else INNER, HIDDEN, GROUP, BLOCKED, SHUFFLE > 0
    token, place = tl.program_id(TOKEN_AXIS) // PLACES, tl.program_id(TOKEN_AXIS) % PLACES
    first = tl.program_id(1 - TOKEN_AXIS) * WIDTH
    row = first + tl.arange(0, WIDTH)
    gate_row, up_row = gate_and_up_rows(row, INNER, GATED, UP_FIRST, INTERLEAVED, SHUFFLE)
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)  # Only now: the next kernel reads the ids before it waits.
    expert = tl.load(ids + token * K + place).to(tl.int64)
    while expert >= 0:
        pair = token * K + place
        weight = tl.load(weights + pair)
        scale_at = expert * scale_stride
        if SCALE_ROWS > 1:
            scale_at += first // 128 * (HIDDEN // 128)
        gate, up = tl.zeros((RUNS, WIDTH), tl.float32), tl.zeros((RUNS, WIDTH), tl.float32)
        for start in tl.static_range(0, HIDDEN, 16 * RUNS):
            k = start + 16 * tl.arange(0, RUNS)
            inside = k < HIDDEN
            gate_runs, for_gate = _load_runs(w, groups, expert, gate_row, k, inside, RAGGED, MATRIX)
            up_runs, for_up = _load_runs(w, groups, expert, up_row, k, inside, RAGGED, MATRIX)
            vector = _runs_of(x + token * HIDDEN + k, inside, RAGGED)
            if SCALE_ROWS > 1:
                for_gate = load_where(gate_scale + scale_at + k // 128, inside, RAGGED)[:, None]
                for_up = load_where(up_scale + scale_at + k // 128, inside, RAGGED)[:, None]
            gate += _dots(gate_runs, vector) * for_gate
            up += _dots(up_runs, vector) * for_up

        gates, ups = tl.sum(gate, 0), tl.sum(up, 0)
        if SCALE_ROWS <= 1 and gate_scale is not None:
            gates *= tl.load(gate_scale + scale_at + (row if SCALE_ROWS == 1 else 0))
            ups *= tl.load(up_scale + scale_at + (row if SCALE_ROWS == 1 else 0))
        if ON_INPUT:
            gates *= weight
            ups *= weight
        values = activated(
            gates, ups, expert, row, bias, alpha, beta, limit, up_limit, INNER, ACTIVATION
        )
        tl.store(h + pair * INNER + row, values if ON_INPUT else values * weight)
        place += PLACES
        expert = tl.load(ids + pair + PLACES, (place < K) & (PLACES < K), -1).to(tl.int64)


@kernel("out", "out_type")
def down(
    h: Value,
    w: Value,
    groups: Value,
    w_scale: Value,
    bias: Value,
    ids: Value,
    weights: Value,
    out: int64,
    out_type: Value,
    K: constexpr,
    K_WIDE: constexpr,
    ON_INPUT: constexpr,
    HIDDEN: constexpr,
    INNER: constexpr,
    SCALE_ROWS: constexpr,
    GROUP: constexpr,
    SHUFFLE: constexpr,
    BLOCKED: constexpr,
    PLACES: constexpr,
    WIDTH: constexpr,
    RUNS: constexpr,
    TOKEN_AXIS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute WIDTH output values of one token, treating its local experts as one long row."""
    MATRIX: constexpr = HIDDEN, INNER, GROUP, BLOCKED, SHUFFLE > 0
    token, first = tl.program_id(TOKEN_AXIS), tl.program_id(1 - TOKEN_AXIS) * WIDTH
    row = first + tl.arange(0, WIDTH)
    ids += token * K
    h += token * (K * INNER)
    total = tl.zeros((RUNS, WIDTH), tl.float32)
    if PLACES == K:
        for start in tl.static_range(0, K * INNER, 16 * RUNS):
            total += _stretch(
                h, w, groups, w_scale, ids, first, start, start == 0 and OVERLAP,
                K, MATRIX, SCALE_ROWS, SHUFFLE, WIDTH, RUNS,
            )  # fmt: skip
    else:
        places = tl.arange(0, K_WIDE)
        here = tl.load(ids + places, places < K, -1, cache_modifier=".cg") >= 0
        for start in range(0, tl.sum(here.to(tl.int32), 0) * INNER, 16 * RUNS):
            total += _stretch(
                h, w, groups, w_scale, ids, first, start, OVERLAP,
                K, MATRIX, SCALE_ROWS, SHUFFLE, WIDTH, RUNS,
            )  # fmt: skip
        wait_for_previous(OVERLAP)
    result = tl.sum(total, 0)
    if bias is not None:
        for place in tl.static_range(K):
            local = tl.load(ids + place).to(tl.int64)
            offsets = tl.load(bias + local * HIDDEN + row, local * HIDDEN + row >= 0, 0.0)
            result += offsets if ON_INPUT else offsets * tl.load(weights + token * K + place)
    store_halves(out, out_type, token * HIDDEN + row, result, None)


@device_function
def _stretch(
    h: Value,
    w: Value,
    groups: Value,
    w_scale: Value,
    ids: Value,
    first: Value,
    start: Value,
    WAIT: constexpr,
    K: constexpr,
    MATRIX: constexpr,
    SCALE_ROWS: constexpr,
    SHUFFLE: constexpr,
    WIDTH: constexpr,
    RUNS: constexpr,
) -> Value:
    """Multiply RUNS runs of `down`'s long row, from `start`."""
    HIDDEN: constexpr = MATRIX[0]
    INNER: constexpr = MATRIX[1]
    row, along = first + tl.arange(0, WIDTH), start + 16 * tl.arange(0, RUNS)
    k = along % INNER
    expert = tl.load(ids + along // INNER, along < K * INNER, -1, cache_modifier=".cg").to(tl.int64)
    live = expert >= 0
    runs, scale = _load_runs(w, groups, expert, shuffled(row, SHUFFLE), k, live, True, MATRIX)
    if SCALE_ROWS > 1:
        block = (expert * (HIDDEN // 128) + first // 128) * (INNER // 128) + k // 128
        scale = tl.load(w_scale + block, live, 0.0)[:, None]
    elif SCALE_ROWS == 1:
        scale = tl.load(w_scale + expert[:, None] * HIDDEN + row[None, :], live[:, None], 0.0)
    elif w_scale is not None:
        scale *= tl.load(w_scale + expert, live, 0.0)[:, None]
    wait_for_previous(WAIT)  # The first weights are on their way while `gate_up` ends.
    return _dots(runs, _runs_of(h + along, live, True)) * scale
