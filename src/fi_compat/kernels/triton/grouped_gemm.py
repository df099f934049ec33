"""The two GEMMs on FP8 tensor cores, over tiles of rows that share an expert.

A *pair* is one token's one choice, numbered token * K + place. With SWAP the weights are the left
operand, which lets Hopper's 64-row instruction serve tiles of only 16 or 32 pairs. SCALE_ROWS
weight rows share a scale: 128 in a block, 1 for scales by row, and 0 stands for the whole matrix.
"""

import triton.language as tl

from fi_compat.kernels.common.activation import activated
from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    device_function,
    gate_and_up_rows,
    kernel,
    let_next_start,
    load_where,
    quantize,
    shuffled,
    wait_for_previous,
)
from fi_compat.kernels.common.tiles import find_tile


@device_function
def _product(rows: Value, weights: Value, SWAP: constexpr, added_to: Value = None) -> Value:
    left, right = weights if SWAP else rows, rows if SWAP else weights
    return tl.dot(left, tl.trans(right), added_to)


@device_function
def _load_rows(pointer: Value, pair: Value, inside: Value, RAGGED: constexpr) -> Value:
    """A tile's spare rows are zeros. Reading a real row instead would crowd its L2 line."""
    real = (pair >= 0)[:, None]
    return tl.load(pointer, real & inside if RAGGED else real, 0.0)


@device_function
def _scale(of_rows: Value, of_weights: Value, SCALE_ROWS: constexpr) -> Value:
    """Only block scales vary along the contraction. The others are applied at the end."""
    return tl.load(of_rows) * tl.load(of_weights) if SCALE_ROWS > 1 else tl.load(of_rows)


@device_function
def _by_pair(vector: Value, SWAP: constexpr) -> Value:
    return vector[None, :] if SWAP else vector[:, None]


@device_function
def _by_column(vector: Value, SWAP: constexpr) -> Value:
    return vector[:, None] if SWAP else vector[None, :]


@kernel("apart", "capacity", "x_scale", "x_scale_step", "x_scale_stride")
def gate_up(
    x: Value,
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
    weights: Value,
    counts: Value,
    apart: Value,
    queues: Value,
    capacity: Value,
    tile_experts: Value,
    tile_pairs: Value,
    h: Value,
    h_scale: Value,
    K: constexpr,
    ON_INPUT: constexpr,
    LOCAL_WIDE: constexpr,
    HIDDEN: constexpr,
    INNER: constexpr,
    SCALE_ROWS: constexpr,
    ACTIVATION: constexpr,
    UP_FIRST: constexpr,
    INTERLEAVED: constexpr,
    SHUFFLE: constexpr,
    BLOCKED: constexpr,
    ROWS: constexpr,
    WIDTH: constexpr,
    SWAP: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute WIDTH intermediate values of ROWS pairs, activate them, and requantise them."""
    ACROSS: constexpr = (INNER + WIDTH - 1) // WIDTH
    STEPS: constexpr = (HIDDEN + 127) // 128
    STEPS_IN_PLACE: constexpr = 8  # As in sm90/fp8/multiplying.cuh, which explains it.
    RAGGED: constexpr = HIDDEN % 128 != 0
    GATED: constexpr = ACTIVATION != "ReLU2"
    HEIGHT: constexpr = 2 * INNER if GATED else INNER
    tile, part = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)

    expert, slot = find_tile(tile, counts, apart, LOCAL_WIDE, ROWS)
    if part == 0:
        tl.store(tile_experts + tile, tl.where(expert < LOCAL_WIDE, expert, -1))
    if expert == LOCAL_WIDE:
        return
    expert = expert.to(tl.int64)
    column = part * WIDTH + tl.arange(0, WIDTH)
    row = column if INNER % WIDTH == 0 else tl.minimum(column, INNER - 1)
    gate_row, up_row = gate_and_up_rows(row, INNER, GATED, UP_FIRST, INTERLEAVED, SHUFFLE)
    w += expert * (HEIGHT * HIDDEN)
    PITCH: constexpr = 128 if BLOCKED else HIDDEN

    pair = tl.load(queues + expert * capacity + slot, slot < tl.load(counts + apart * expert), -1)
    if part == 0:
        tl.store(tile_pairs + tile * ROWS + tl.arange(0, ROWS), pair)
    token = (tl.maximum(pair, 0) // K).to(tl.int64)
    depth = tl.arange(0, 128)[None, :]
    x += token[:, None] * HIDDEN + depth
    gate_at, up_at = gate_row[:, None] * PITCH + depth, up_row[:, None] * PITCH + depth
    x_scale += token * x_scale_stride
    scale_at = expert * scale_stride
    if SCALE_ROWS > 1:
        scale_at += part * WIDTH // 128 * STEPS

    gate = tl.zeros((WIDTH, ROWS) if SWAP else (ROWS, WIDTH), tl.float32)
    up = tl.zeros_like(gate)
    # Block scales are loaded a step ahead, so that nothing waits for them.
    for_gate = _scale(x_scale, gate_scale + scale_at, SCALE_ROWS)
    for_up = _scale(x_scale, up_scale + scale_at, SCALE_ROWS)
    recent_gate, recent_up = tl.zeros_like(gate), tl.zeros_like(gate)
    for step in range(STEPS):
        inside = depth < HIDDEN - step * 128
        if SCALE_ROWS > 1:
            ahead = tl.minimum(step + 1, STEPS - 1)
            upcoming = tl.load(x_scale + ahead * x_scale_step)
            gate_block = tl.load(gate_scale + scale_at + ahead)
            up_block = tl.load(up_scale + scale_at + ahead)
        rows = _load_rows(x + step * 128, pair, inside, RAGGED)
        slab = w + step * (HEIGHT * 128 if BLOCKED else 128)
        gate_weights = load_where(slab + gate_at, inside, RAGGED)
        up_weights = load_where(slab + up_at, inside, RAGGED)
        if SCALE_ROWS > 1:
            gate += _product(rows, gate_weights, SWAP) * _by_pair(for_gate, SWAP)
            up += _product(rows, up_weights, SWAP) * _by_pair(for_up, SWAP)
            for_gate, for_up = upcoming * gate_block, upcoming * up_block
        else:  # The tensor cores add in place, and the scales wait until the end.
            recent_gate = _product(rows, gate_weights, SWAP, recent_gate)
            if GATED:
                recent_up = _product(rows, up_weights, SWAP, recent_up)
            if step % STEPS_IN_PLACE == STEPS_IN_PLACE - 1:
                gate, up = gate + recent_gate, up + recent_up
                recent_gate, recent_up = tl.zeros_like(gate), tl.zeros_like(gate)

    if SCALE_ROWS <= 1:
        gate = (gate + recent_gate) * _by_pair(for_gate, SWAP)
        up = (up + recent_up) * _by_pair(for_up, SWAP)
    if SCALE_ROWS == 1:
        gate *= _by_column(tl.load(gate_scale + scale_at + row), SWAP)
        up *= _by_column(tl.load(up_scale + scale_at + row), SWAP)
    elif SCALE_ROWS == 0:
        gate *= tl.load(gate_scale + scale_at)
        up *= tl.load(up_scale + scale_at)
    if ON_INPUT:
        weight = _by_pair(tl.load(weights + pair, pair >= 0, 0.0), SWAP)
        gate *= weight
        up *= weight
    values = activated(
        gate, up, expert, _by_column(row, SWAP), bias, alpha, beta, limit, up_limit,
        INNER, ACTIVATION, FOR_FP8=True,
    )  # fmt: skip
    values, scales = quantize(values, 0 if SWAP else 1)
    pair = pair.to(tl.int64)
    wanted = _by_pair(pair >= 0, SWAP) & _by_column(column < INNER, SWAP)
    tl.store(h + _by_pair(pair * INNER, SWAP) + _by_column(column, SWAP), values, wanted)
    tl.store(h_scale + pair * ACROSS + part, scales, pair >= 0)


@kernel()
def down(
    h: Value,
    h_scale: Value,
    w: Value,
    w_scale: Value,
    tile_experts: Value,
    tile_pairs: Value,
    parts: Value,
    HIDDEN: constexpr,
    INNER: constexpr,
    SCALE_ROWS: constexpr,
    SHUFFLE: constexpr,
    BLOCKED: constexpr,
    TILE_ROWS: constexpr,
    DEPTH: constexpr,
    ROWS: constexpr,
    WIDTH: constexpr,
    REPEATS: constexpr,
    SWAP: constexpr,
    IN_L2: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute REPEATS runs of WIDTH output values for ROWS pairs. DEPTH is `gate_up`'s WIDTH."""
    ACROSS: constexpr = (HIDDEN + WIDTH * REPEATS - 1) // (WIDTH * REPEATS)
    STEPS: constexpr = (INNER + DEPTH - 1) // DEPTH
    RAGGED: constexpr = INNER % DEPTH != 0
    EVEN: constexpr = HIDDEN % (WIDTH * REPEATS) == 0
    first_row = tl.program_id(0) // ACROSS * ROWS
    first_column = tl.program_id(0) % ACROSS * (WIDTH * REPEATS)
    PITCH: constexpr = 128 if BLOCKED else INNER
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)

    expert = tl.load(tile_experts + first_row // TILE_ROWS).to(tl.int64)
    if expert < 0:
        return
    if ROWS < TILE_ROWS:  # noqa: SIM102
        if tl.load(tile_pairs + first_row) < 0:
            return
    pair = tl.load(tile_pairs + first_row + tl.arange(0, ROWS))
    # A tile's spare rows take its first pair's scales, which are sure to have been written.
    source = tl.where(pair >= 0, pair, tl.load(tile_pairs + first_row)).to(tl.int64)
    depth = tl.arange(0, DEPTH)[None, :]
    h += source[:, None] * INNER + depth
    h_scale += source * STEPS
    w += expert * (HIDDEN * INNER)
    parts += _by_pair(source * HIDDEN, SWAP)

    # One flat loop, so that the next run's loads are in flight while this one is stored.
    total = tl.zeros((WIDTH, ROWS) if SWAP else (ROWS, WIDTH), tl.float32)
    blocks = w_scale + expert * (HIDDEN // 128 * (INNER // 128))
    scale = _scale(h_scale, blocks + first_column // 128 * (INNER // 128), SCALE_ROWS)
    for turn in range(REPEATS * STEPS):
        step = turn % STEPS
        start = first_column + turn // STEPS * WIDTH
        column = start + tl.arange(0, WIDTH)
        row = column if EVEN else tl.minimum(column, HIDDEN - 1)
        k = step * DEPTH
        inside = depth < INNER - k
        ahead = (turn + 1) % STEPS
        upcoming = tl.load(h_scale + ahead)
        if SCALE_ROWS > 1:
            block = tl.minimum(first_column + (turn + 1) // STEPS * WIDTH, HIDDEN - 1) // 128
            of_block = tl.load(blocks + block * (INNER // 128) + ahead * DEPTH // 128)
        slab = w + (k // 128 * (HIDDEN * 128) + k % 128 if BLOCKED else k)
        at = shuffled(row, SHUFFLE)[:, None] * PITCH + depth
        rows = _load_rows(h + k, pair, inside, RAGGED)
        total += _product(rows, load_where(slab + at, inside, RAGGED), SWAP) * _by_pair(scale, SWAP)
        scale = upcoming * of_block if SCALE_ROWS > 1 else upcoming
        if REPEATS > 1:  # noqa: SIM102
            if step == STEPS - 1:
                _store(total, parts, pair, column, w_scale, expert, HIDDEN, SCALE_ROWS, SWAP, IN_L2)
                total = tl.zeros_like(total)
    if REPEATS == 1:
        column = first_column + tl.arange(0, WIDTH)
        _store(total, parts, pair, column, w_scale, expert, HIDDEN, SCALE_ROWS, SWAP, IN_L2)


@device_function
def _store(
    total: Value,
    parts: Value,
    pair: Value,
    column: Value,
    w_scale: Value,
    expert: Value,
    HIDDEN: constexpr,
    SCALE_ROWS: constexpr,
    SWAP: constexpr,
    IN_L2: constexpr,
) -> None:
    if SCALE_ROWS == 1:
        total *= _by_column(tl.load(w_scale + expert * HIDDEN + column, column < HIDDEN), SWAP)
    elif SCALE_ROWS == 0:
        total *= tl.load(w_scale + expert)
    wanted = _by_pair(pair >= 0, SWAP) & _by_column(column < HIDDEN, SWAP)
    at = parts + _by_column(column, SWAP)
    tl.store(at, total.to(tl.bfloat16), wanted, eviction_policy="evict_last" if IN_L2 else "")
