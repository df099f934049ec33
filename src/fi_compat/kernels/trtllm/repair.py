"""Runs single rows through block FP8 experts. A sound row costs one load, and any other is slow."""

import triton.language as tl

from fi_compat.kernels.common import select_experts
from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    device_function,
    gate_and_up_rows,
    int64,
    kernel,
    shuffled,
    swiglu,
)
from fi_compat.kernels.common.select_experts import choose


@device_function
def _block_times(
    vector: Value,
    matrix: Value,
    rows: Value,
    step: Value,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    BLOCKED: constexpr,
) -> Value:
    """Multiply 128 stored `rows` by `vector`, over the 128 columns numbered `step`."""
    starts = (step * HEIGHT + rows) * 128 if BLOCKED else rows * WIDTH + step * 128
    block = tl.load(matrix + starts[:, None] + tl.arange(0, 128)[None, :])
    return tl.sum(block.to(tl.float32) * vector[None, :], 1)


@device_function
def _through_expert(
    expert: Value,
    weight: Value,
    token: Value,
    weights: Value,
    HIDDEN: constexpr,
    INNER: constexpr,
    BLOCKS_WIDE: constexpr,
    UP_FIRST: constexpr,
    SHUFFLE: constexpr,
    BLOCKED: constexpr,
) -> Value:
    """One expert's weighted result, as [BLOCKS_WIDE, 128]."""
    STEPS: constexpr = HIDDEN // 128
    PARTS: constexpr = INNER // 128
    x, x_step, x_scale, x_scale_step = token
    gate_up, gate_scale, up_scale, down, down_scale = weights
    matrix = gate_up + expert * (2 * INNER * HIDDEN)
    second = down + expert * (HIDDEN * INNER)
    block, lane = tl.arange(0, BLOCKS_WIDE), tl.arange(0, 128)
    total = tl.zeros((BLOCKS_WIDE, 128), tl.float32)
    for part in range(PARTS):
        gate_rows, up_rows = gate_and_up_rows(
            part * 128 + lane, INNER, True, UP_FIRST, False, SHUFFLE
        )
        gate, up = tl.zeros((128,), tl.float32), tl.zeros((128,), tl.float32)
        for step in range(STEPS):
            vector = tl.load(x + (step * 128 + lane) * x_step).to(tl.float32)
            vector *= tl.load(x_scale + step * x_scale_step)
            at = (expert * 2 * PARTS + part) * STEPS + step
            gate += tl.load(gate_scale + at) * _block_times(
                vector, matrix, gate_rows, step, 2 * INNER, HIDDEN, BLOCKED
            )
            up += tl.load(up_scale + at) * _block_times(
                vector, matrix, up_rows, step, 2 * INNER, HIDDEN, BLOCKED
            )
        hidden = swiglu(gate, weight * up)
        for step in range(STEPS):
            rows = shuffled(step * 128 + lane, SHUFFLE)
            piece = _block_times(hidden, second, rows, part, HIDDEN, INNER, BLOCKED)
            piece *= tl.load(down_scale + (expert * STEPS + step) * PARTS + part)
            total += tl.where(block[:, None] == step, piece[None, :], 0.0)
    return total


@device_function
def _count_not_finite(values: Value) -> Value:
    return tl.sum(tl.where(tl.abs(values) < float("inf"), 0, 1))


@kernel(*select_experts.PER_BATCH, "x_scale", "x_scale_step", "x_scale_stride")
def repair_rows(
    source: int64,
    source_type: Value,
    source_stride: int64,
    source_step: int64,
    given: int64,
    given_type: Value,
    given_stride: int64,
    given_step: int64,
    first_expert: Value,
    scale: Value,
    router_bias: Value,
    expert_map: Value,
    x: Value,
    x_strides: Value,
    x_scale: Value,
    x_scale_step: Value,
    x_scale_stride: Value,
    gate_up: Value,
    gate_scale: Value,
    up_scale: Value,
    down: Value,
    down_scale: Value,
    out: Value,
    was_needed: Value,
    ROUTER: constexpr,
    LOCAL: constexpr,
    K: constexpr,
    K_WIDE: constexpr,
    ON_INPUT: constexpr,
    HIDDEN: constexpr,
    INNER: constexpr,
    BLOCKS_WIDE: constexpr,
    UP_FIRST: constexpr,
    SHUFFLE: constexpr,
    BLOCKED: constexpr,
) -> None:
    STEPS: constexpr = HIDDEN // 128
    token = tl.program_id(0).to(tl.int64)
    first = tl.load(out + token * HIDDEN).to(tl.float32)  # NaN in a block reaches every column.
    if first == first:
        return
    chosen_from = source, source_type, source_stride, source_step
    given_weights = given, given_type, given_stride, given_step
    local, weights = choose(
        token, chosen_from, given_weights, first_expert, scale, router_bias, expert_map,
        ROUTER, LOCAL, K, K_WIDE, ON_INPUT,
    )  # fmt: skip
    x += token * x_strides[0]
    x_scale += token * x_scale_stride
    block, lane = tl.arange(0, BLOCKS_WIDE), tl.arange(0, 128)
    column = block[:, None] * 128 + lane[None, :]
    given = tl.load(x + column * x_strides[1], column < HIDDEN, 0.0).to(tl.float32)
    given *= tl.load(x_scale + block * x_scale_step, block < STEPS, 0.0)[:, None]
    # Engines pad batches with rows of garbage. Those must stay cheap.
    if _count_not_finite(given) + _count_not_finite(weights) > 0:
        return
    if was_needed is not None:
        tl.store(was_needed, 1)

    total = tl.zeros((BLOCKS_WIDE, 128), tl.float32)
    for rank in range(K):
        is_this = tl.arange(0, K_WIDE) == rank
        expert = tl.sum(tl.where(is_this, local, 0), 0).to(tl.int64)
        weight = tl.sum(tl.where(is_this, weights, 0.0), 0)
        if expert >= 0:
            total += _through_expert(
                expert, weight, (x, x_strides[1], x_scale, x_scale_step),
                (gate_up, gate_scale, up_scale, down, down_scale),
                HIDDEN, INNER, BLOCKS_WIDE, UP_FIRST, SHUFFLE, BLOCKED,
            )  # fmt: skip
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)


@kernel("x_scale", "tokens")
def complete_rows(
    left_out: Value,
    x: Value,
    x_scale: Value,
    tokens: Value,
    out: Value,
    gate_up: Value,
    gate_scale: Value,
    up_scale: Value,
    down: Value,
    down_scale: Value,
    HIDDEN: constexpr,
    INNER: constexpr,
    BLOCKS_WIDE: constexpr,
    UP_FIRST: constexpr,
    SHUFFLE: constexpr,
    BLOCKED: constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    if tl.load(left_out + 2 * token) == 0:
        return
    column = tl.arange(0, BLOCKS_WIDE)[:, None] * 128 + tl.arange(0, 128)[None, :]
    total = tl.load(out + token * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    for place in range(2):
        packed = tl.load(left_out + 2 * token + place)
        if packed != 0:
            weight = (packed << 16).to(tl.float32, bitcast=True)
            total += _through_expert(
                (packed >> 16).to(tl.int64), weight,
                (x + token * HIDDEN, 1, x_scale + token, tokens),
                (gate_up, gate_scale, up_scale, down, down_scale),
                HIDDEN, INNER, BLOCKS_WIDE, UP_FIRST, SHUFFLE, BLOCKED,
            )  # fmt: skip
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
