"""The two GEMMs for a handful of tokens, as matrix-vector products.

These wait on memory, not arithmetic. So they spread the weights over many small programs, and
leave the activations unquantised. SCALE_ROWS is as in `grouped`.
"""

import triton.language as tl

from fi_compat.backends.triton.activation import activated
from fi_compat.backends.triton.language import (
    Value,
    constexpr,
    device_function,
    gate_and_up_rows,
    kernel,
    let_next_start,
    load_where,
    shuffled,
    wait_for_previous,
)


@device_function
def _dots(weights: Value, vector: Value) -> Value:
    """[runs, rows, 16] by [runs, 16]. A thread holds whole runs, so no data moves between them."""
    return tl.sum(weights.to(tl.float32) * vector[:, None, :], 2)


@device_function
def _runs_of(start: Value, mask: Value, MASKED: constexpr) -> Value:
    """Load 16 values from each `start` in two halves, which leaves a whole run in one thread."""
    at = start[:, None] + tl.arange(0, 8)[None, :]
    halves = tl.join(
        load_where(at, mask[:, None], MASKED), load_where(at + 8, mask[:, None], MASKED)
    )
    return tl.reshape(tl.permute(halves, (0, 2, 1)), (start.shape[0], 16)).to(tl.float32)


@kernel("x_scale_step", "x_scale_stride")
def gate_up(
    x: Value,
    x_stride: Value,
    x_scale: Value,
    x_scale_step: Value,
    x_scale_stride: Value,
    w: Value,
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
    ACTIVATION: constexpr,
    UP_FIRST: constexpr,
    INTERLEAVED: constexpr,
    SHUFFLE: constexpr,
    BLOCKED: constexpr,
    WIDTH: constexpr,
    RUNS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute WIDTH intermediate values of one pair, already multiplied by its weight."""
    RAGGED: constexpr = HIDDEN % (16 * RUNS) != 0
    PITCH: constexpr = 128 if BLOCKED else HIDDEN
    pair, first = tl.program_id(1), tl.program_id(0) * WIDTH
    token, row = pair // K, first + tl.arange(0, WIDTH)
    GATED: constexpr = ACTIVATION != "ReLU2"
    HEIGHT: constexpr = 2 * INNER if GATED else INNER
    gate_row, up_row = gate_and_up_rows(row, INNER, GATED, UP_FIRST, INTERLEAVED, SHUFFLE)
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)  # Only now: the next kernel reads the ids before it waits.
    expert = tl.load(ids + pair).to(tl.int64)
    if expert < 0:
        return
    weight = tl.load(weights + pair)
    w += expert * (HEIGHT * HIDDEN)
    scale_at = expert * scale_stride
    if SCALE_ROWS > 1:
        scale_at += first // 128 * (HIDDEN // 128)

    gate, up = tl.zeros((RUNS, WIDTH), tl.float32), tl.zeros((RUNS, WIDTH), tl.float32)
    within = tl.arange(0, 16)[None, None, :]
    for start in tl.static_range(0, HIDDEN, 16 * RUNS):
        k = start + 16 * tl.arange(0, RUNS)
        inside = k < HIDDEN
        offset = k // 128 * (HEIGHT * 128) + k % 128 if BLOCKED else k
        at = w + tl.multiple_of(offset, 16)[:, None, None] + within
        gate_weights = load_where(
            at + gate_row[None, :, None] * PITCH, inside[:, None, None], RAGGED
        )
        up_weights = load_where(at + up_row[None, :, None] * PITCH, inside[:, None, None], RAGGED)
        vector = _runs_of(x + token * x_stride + k, inside, RAGGED)
        for_gate = tl.full((RUNS,), 1.0, tl.float32)
        if x_scale is not None:
            at_scale = x_scale + token * x_scale_stride + k // 128 * x_scale_step
            for_gate = load_where(at_scale, inside, RAGGED)
        for_up = for_gate
        if SCALE_ROWS > 1:
            for_gate *= load_where(gate_scale + scale_at + k // 128, inside, RAGGED)
            for_up *= load_where(up_scale + scale_at + k // 128, inside, RAGGED)
        gate += _dots(gate_weights, vector) * for_gate[:, None]
        up += _dots(up_weights, vector) * for_up[:, None]

    gate, up = tl.sum(gate, 0), tl.sum(up, 0)
    if SCALE_ROWS <= 1:
        gate *= tl.load(gate_scale + scale_at + (row if SCALE_ROWS == 1 else 0))
        up *= tl.load(up_scale + scale_at + (row if SCALE_ROWS == 1 else 0))
    if ON_INPUT:
        gate *= weight
        up *= weight
    values = activated(gate, up, expert, row, bias, alpha, beta, limit, up_limit, INNER, ACTIVATION)
    tl.store(h + pair * INNER + row, values if ON_INPUT else values * weight)


@kernel()
def down(
    h: Value,
    w: Value,
    w_scale: Value,
    bias: Value,
    ids: Value,
    weights: Value,
    out: Value,
    K: constexpr,
    ON_INPUT: constexpr,
    HIDDEN: constexpr,
    INNER: constexpr,
    SCALE_ROWS: constexpr,
    SHUFFLE: constexpr,
    BLOCKED: constexpr,
    WIDTH: constexpr,
    RUNS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute WIDTH output values of one token, treating its K experts as one long row."""
    token, first = tl.program_id(1), tl.program_id(0) * WIDTH
    row = first + tl.arange(0, WIDTH)
    stored = shuffled(row, SHUFFLE)[None, :, None] * (128 if BLOCKED else INNER)
    within = tl.arange(0, 16)[None, None, :]
    total = tl.zeros((RUNS, WIDTH), tl.float32)
    for start in tl.static_range(0, K * INNER, 16 * RUNS):
        along = start + 16 * tl.arange(0, RUNS)
        k = along % INNER
        chosen = ids + token * K + along // INNER
        expert = tl.load(chosen, along < K * INNER, -1, cache_modifier=".cg").to(tl.int64)
        live = expert >= 0
        offset = expert * (HIDDEN * INNER) + (k // 128 * (HIDDEN * 128) + k % 128 if BLOCKED else k)
        at = w + stored + tl.multiple_of(offset, 16)[:, None, None] + within
        values = tl.load(at, live[:, None, None], 0.0)
        if SCALE_ROWS > 1:
            block = (expert * (HIDDEN // 128) + first // 128) * (INNER // 128) + k // 128
            scale = tl.load(w_scale + block, live, 0.0)[:, None]
        elif SCALE_ROWS == 1:
            scale = tl.load(w_scale + expert[:, None] * HIDDEN + row[None, :], live[:, None], 0.0)
        else:
            scale = tl.load(w_scale + expert, live, 0.0)[:, None]
        if start == 0:
            wait_for_previous(OVERLAP)  # The first weights are on their way while `gate_up` ends.
        vector = _runs_of(h + token * (K * INNER) + along, live, True)
        total += _dots(values, vector) * scale
    result = tl.sum(total, 0)
    if bias is not None:
        for place in tl.static_range(K):
            local = tl.load(ids + token * K + place).to(tl.int64)
            offsets = tl.load(bias + local * HIDDEN + row, local * HIDDEN + row >= 0, 0.0)
            result += offsets if ON_INPUT else offsets * tl.load(weights + token * K + place)
    tl.store(out + token * HIDDEN + row, result)
