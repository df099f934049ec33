"""The one launch before FlashInfer's calls, and the one that sums their results."""

import triton.language as tl

from fi_compat.kernels.common import select_experts
from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    device_function,
    int64,
    kernel,
    quantize,
)
from fi_compat.kernels.common.select_experts import choose, row_of
from fi_compat.kernels.trtllm.row_scaled import write_part
from fi_compat.numerics import staging

_QUIET = tl.constexpr(staging.QUIET)
_SPARE = tl.constexpr(staging.SPARE)
_NEVER = tl.constexpr(staging.NEVER)
_LEAST_SUM = tl.constexpr(staging.LEAST_SUM)


@kernel(*select_experts.PER_BATCH, "scale_in", "table_stride", "rows", "scale_step", "scale_stride")
def stage_rows(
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
    table: Value,
    table_stride: Value,
    factors: Value,
    left_out: Value,
    rows: Value,
    x: Value,
    x_strides: Value,
    scale_in: Value,
    scale_step: Value,
    scale_stride: Value,
    x_out: Value,
    scale_out: Value,
    quiet: Value,
    ROUTER: constexpr,
    LOCAL: constexpr,
    K: constexpr,
    K_WIDE: constexpr,
    ON_INPUT: constexpr,
    KIND: constexpr,
    SHAPE: constexpr,
    COLUMNS_WIDE: constexpr,
    ROWS: constexpr,
    ROW_SCALED: constexpr,
    GROUP: constexpr,
    HIDDEN: constexpr,
    PARTS: constexpr,
    CHUNKS: constexpr,
    BLOCKS: constexpr,
) -> None:
    """Of each token's 1 + PARTS programs the first writes its routing, the others its rows.

    GROUP input values share a scale. With 0, all of a token's do.
    """
    WEIGHTED: constexpr = ON_INPUT and KIND != "native"
    token = (tl.program_id(0) // (1 + PARTS)).to(tl.int64)
    role = tl.program_id(0) % (1 + PARTS)
    chosen_from = source, source_type, source_stride, source_step
    given_weights = given, given_type, given_stride, given_step
    if role == 0:
        if KIND != "native":
            local, weights = choose(
                token, chosen_from, given_weights, first_expert, scale, router_bias, expert_map,
                ROUTER, LOCAL, K, K_WIDE, ON_INPUT,
            )  # fmt: skip
            if WEIGHTED:
                weights = tl.full((K_WIDE,), 1.0, tl.float32)
            if left_out is not None:
                local = _leave_out(local, weights, left_out + 2 * token, SHAPE[7], SHAPE[8])
            _encode(
                local,
                weights,
                token,
                table,
                table_stride,
                factors,
                rows,
                KIND,
                SHAPE,
                COLUMNS_WIDE,
                ROWS,
            )
        elif table is not None:
            expert = tl.arange(0, COLUMNS_WIDE)
            logits = row_of(chosen_from, token, expert, expert < SHAPE[4], 0.0)
            tl.store(table + token * SHAPE[4] + expert, logits, expert < SHAPE[4])
    elif PARTS > 0:
        row_weights = tl.full((K_WIDE,), 1.0, tl.float32)
        if WEIGHTED:
            _, row_weights = choose(
                token, chosen_from, given_weights, first_expert, scale, router_bias, expert_map,
                ROUTER, LOCAL, K, K_WIDE, ON_INPUT,
            )  # fmt: skip
        for copy in range(ROWS):
            row = token * ROWS + copy
            weight = (
                tl.sum(tl.where(tl.arange(0, K_WIDE) == copy, row_weights, 0.0), 0)
                if WEIGHTED
                else 1.0
            )
            if not ROW_SCALED:
                _write_fp8(
                    x, x_strides, token, row, rows, role - 1, weight, scale_in, scale_step,
                    scale_stride, x_out, scale_out, quiet, GROUP == 0, HIDDEN, CHUNKS, BLOCKS,
                )  # fmt: skip
            else:
                write_part(
                    x + token * x_strides[0], x_strides[1], weight, scale_in, x_out, scale_out,
                    row, role - 1, GROUP, HIDDEN, SHAPE[5], BLOCKS * 128,
                )  # fmt: skip


@device_function
def _write_fp8(
    x: Value,
    x_strides: Value,
    token: Value,
    row: Value,
    rows: Value,
    part: Value,
    weight: Value,
    scale_in: Value,
    scale_step: Value,
    scale_stride: Value,
    x_out: Value,
    scale_out: Value,
    quiet: Value,
    STATIC: constexpr,
    HIDDEN: constexpr,
    CHUNKS: constexpr,
    BLOCKS: constexpr,
) -> None:
    IS_FP8: constexpr = x.dtype.element_ty == tl.float8e4nv
    loud = 0
    for chunk in range(CHUNKS):
        block = (part * CHUNKS + chunk) * BLOCKS + tl.arange(0, BLOCKS)
        column = block[:, None] * 128 + tl.arange(0, 128)[None, :]
        values = tl.load(x + token * x_strides[0] + column * x_strides[1], column < HIDDEN, 0.0)
        if STATIC:
            factor = weight if IS_FP8 else weight / tl.load(scale_in)
            values = tl.clamp(values.to(tl.float32) * factor, -448.0, 448.0, tl.PropagateNan.ALL)
            values = values.to(tl.float8e4nv)
        else:
            # Sizes come from the values as loaded. ptxas 12.8 can read the wrong register
            # when a value is converted to FP8 and back within one kernel.
            sizes = tl.abs(values.to(tl.float32) * weight)
            if IS_FP8:
                at = scale_in + token * scale_stride + block * scale_step
                scales = tl.load(at, block * 128 < HIDDEN, 0.0)
                sizes *= tl.abs(scales)[:, None]
            else:
                values, scales = quantize(values.to(tl.float32), 1)
            if scale_out is not None:
                tl.store(scale_out + block * rows + row, scales * weight, block * 128 < HIDDEN)
            if quiet is not None:
                loud |= tl.max(tl.where(sizes < _QUIET, 0, 1))
        if x_out is not None:
            tl.store(x_out + row * HIDDEN + column, values, column < HIDDEN)
    if quiet is not None:
        tl.store(quiet + row, loud == 0)


@device_function
def _pack(ids: Value, weights: Value) -> Value:
    return ids << 16 | weights.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32)


@device_function
def _leave_out(
    local: Value, weights: Value, left_out: Value, MOST_LATE: constexpr, FIRST_LATE: constexpr
) -> Value:
    is_late = local >= FIRST_LATE
    beyond = tl.where(is_late, tl.cumsum(is_late.to(tl.int32), 0) - MOST_LATE, 0)
    for place in tl.static_range(2):
        tl.store(left_out + place, tl.sum(tl.where(beyond == place + 1, _pack(local, weights), 0)))
    return tl.where(beyond > 0, -1, local)


@device_function
def _encode(
    local: Value,
    weights: Value,
    token: Value,
    table: Value,
    table_stride: Value,
    factors: Value,
    rows: Value,
    KIND: constexpr,
    SHAPE: constexpr,
    COLUMNS_WIDE: constexpr,
    ROWS: constexpr,
) -> None:
    CALLS: constexpr = SHAPE[0]
    SLICE: constexpr = SHAPE[1]
    OFFSET: constexpr = SHAPE[2]
    CHOICES: constexpr = SHAPE[3]
    COLUMNS: constexpr = SHAPE[4]
    EXTRA_PICKS: constexpr = SHAPE[6]  # Or -1, unless the setup is `all_local`.
    place = tl.arange(0, local.shape[0])
    for call in range(CALLS):
        base = table + call * table_stride.to(tl.int64)
        column = local - call * SLICE
        mine = (column >= 0) & (column < SLICE)
        if KIND == "packed":
            packed = _pack(tl.where(mine, column + OFFSET, -1), tl.where(mine, weights, 0.0))
            first = base + token * (ROWS * CHOICES)
            tl.store(first + place, packed, place < ROWS * CHOICES)
            if local.shape[0] < ROWS * CHOICES:
                beyond = local.shape[0] + place
                tl.store(first + beyond, -1 << 16, beyond < ROWS * CHOICES)
        else:
            for copy in range(ROWS):
                row = token * ROWS + copy
                here = mine & (place // CHOICES == copy)
                every = tl.arange(0, COLUMNS_WIDE)
                if KIND == "sigmoid-logits":
                    total = tl.sum(tl.where(here, weights, 0.0), 0)
                    tl.store(factors + call * rows + row, total)
                    share = tl.where(total > _LEAST_SUM, weights / (2 * total), 0.25)
                    values = tl.maximum(tl.log(share / (1 - share)), _NEVER)
                    background = tl.full((COLUMNS_WIDE,), _NEVER, tl.float32)
                    if EXTRA_PICKS >= 0:  # The kernel would divide a row of padding by zero.
                        background = tl.where(tl.max(here.to(tl.int32), 0) > 0, background, 0.0)
                elif EXTRA_PICKS >= 0:
                    values = weights
                    background = tl.where(
                        (every >= SLICE) & (every < SLICE + EXTRA_PICKS), 1.0, 0.0
                    )
                else:
                    values = weights
                    background = tl.where(every < SLICE, -float("inf"), _SPARE)
                tl.store(base + row * COLUMNS + every, background, every < COLUMNS)
                tl.debug_barrier()  # The chosen columns are written over the background.
                tl.store(base + row * COLUMNS + column, values, here)


@kernel("rows")
def combine_rows(
    partials: Value,
    factors: Value,
    quiet: Value,
    rows: Value,
    out: Value,
    ROWS: constexpr,
    HIDDEN: constexpr,
    PITCH: constexpr,
    WIDTH: constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for call in tl.static_range(len(partials)):
        for copy in tl.static_range(ROWS):
            row = token * ROWS + copy
            part = tl.load(partials[call] + row * PITCH + column, column < HIDDEN).to(tl.float32)
            if quiet is not None:
                part = tl.where((tl.load(quiet + row) != 0) & (part != part), 0.0, part)
            if factors is not None:
                part *= tl.load(factors + call * rows + row)
            total += part
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
