"""`staging` in one launch before FlashInfer's calls and one after them."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from fi_compat.backends.tensors import Batch, ExpertTensors, is_plain
from fi_compat.backends.triton import choosing
from fi_compat.backends.triton.choosing import choose, row_of
from fi_compat.backends.triton.configs import QUANTIZE_BLOCKS, SUM_WIDTH
from fi_compat.backends.triton.language import (
    FUSED,
    Value,
    constexpr,
    device_function,
    int64,
    kernel,
    power_of_two,
    quantize,
)
from fi_compat.backends.triton.launching import broadcast_strides
from fi_compat.backends.trtllm import row_scaled, staging
from fi_compat.backends.trtllm.fused_row_scaled import write_part
from fi_compat.backends.trtllm.staging import Staged
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.versions.call_setup import FIRST_LATE, CallSetup
from fi_compat.versions.remedies import Remedy

_QUIET = tl.constexpr(staging.QUIET)
_SPARE = tl.constexpr(staging.SPARE)
_NEVER = tl.constexpr(staging.NEVER)
_LEAST_SUM = tl.constexpr(staging.LEAST_SUM)
_FIRST_LATE = tl.constexpr(FIRST_LATE)


def stage(setup: CallSetup, spec: LayerSpec, tensors: ExpertTensors, batch: Batch) -> Staged:
    (x, x_scale, logits), device = batch[:3], batch.x.device
    tokens, block = x.shape[0], setup.kernel.block_scaled
    rows = tokens * setup.rows
    weighted = spec.routing.weight_on_input and setup.kind != "native"
    x_out = scale_out = quiet = factors = table = left_out = None

    if staging.is_foreign(spec) and x_scale is not None:
        x, x_scale = x.contiguous(), x_scale.contiguous()
    width = setup.padded_hidden or spec.hidden
    if setup.kernel.row_scaled:
        if x_scale is None and not spec.float_input:
            x_out, scale_out = row_scaled.empty(spec.format.input, rows, width, device)
        elif weighted:  # Too rare to be worth a kernel.
            return staging.stage(setup, spec, tensors, batch)
        else:
            x, x_scale = row_scaled.as_given(setup, spec, batch)
    elif x.dtype != fp8.DTYPE or setup.rows > 1 or not is_plain(x) or (weighted and not block):
        x_out = torch.empty((rows, spec.hidden), dtype=fp8.DTYPE, device=device)
    if block and (setup.rows > 1 or weighted or not staging.scale_is_plain(spec, x, x_scale)):
        scale_out = torch.empty((spec.hidden // BLOCK, rows), dtype=torch.float32, device=device)
    if Remedy.CLEAR_ZEROS in setup.remedies:
        quiet = torch.empty(rows, dtype=torch.int8, device=device)
    if setup.kind == "sigmoid-logits":
        factors = torch.empty((setup.calls, rows), dtype=torch.float32, device=device)
    if setup.most_late is not None:
        left_out = torch.empty((rows, 2), dtype=torch.int32, device=device)

    given = logits.dtype if logits is not None and setup.kind == "native" else torch.bfloat16
    dtype = staging.logits_dtype(setup, given)
    tables: Sequence[Tensor]
    if setup.kind == "packed":
        table = torch.empty((setup.calls, rows, setup.top_k), dtype=torch.int32, device=device)
        tables = table.unbind()
    elif logits is not None and staging.logits_are_plain(setup, logits):
        tables = (logits,)
    else:
        table, tables = staging.new_tables(setup, rows, dtype, device)

    # Whether a row is all zeros depends on all of it, so for `quiet` one program takes a row.
    chunks = parts(width, BLOCK * QUANTIZE_BLOCKS)
    idle = x_out is None and scale_out is None and quiet is None
    programs = 0 if idle else 1 if quiet is not None else chunks
    if programs or table is not None:
        scale_in = x_scale if block else tensors.first.input_scale
        step, stride = broadcast_strides(scale_in)
        _stage[tokens * (1 + programs),](
            *choosing.inputs(spec, tensors, batch),
            **choosing.constants(spec, batch),
            table=table,
            table_stride=0 if table is None else table.stride(0),
            factors=factors,
            left_out=left_out,
            rows=rows,
            x=x,
            x_strides=x.stride(),
            scale_in=scale_in,
            scale_step=step,
            scale_stride=stride,
            x_out=x_out,
            scale_out=scale_out,
            quiet=quiet,
            KIND=setup.kind,
            SHAPE=(
                setup.calls,
                setup.slice_size,
                setup.offset,
                setup.choices,
                setup.columns,
                width,
                setup.top_k - setup.choices if setup.all_local else -1,
                setup.most_late or 0,
            ),
            COLUMNS_WIDE=power_of_two(setup.columns),
            ROWS=setup.rows,
            ROW_SCALED=setup.kernel.row_scaled,
            GROUP=setup.kernel.format.input_scale.columns or 0,
            HIDDEN=spec.hidden,
            PARTS=programs,
            CHUNKS=chunks // max(programs, 1),
            BLOCKS=QUANTIZE_BLOCKS,
            num_warps=1,
            **FUSED,
        )
    x_scale = None if setup.kernel.static_input else x_scale if scale_out is None else scale_out
    return Staged(x if x_out is None else x_out, x_scale, tables, factors, quiet, left_out)


@kernel(*choosing.PER_BATCH, "scale_in", "table_stride", "rows", "scale_step", "scale_stride")
def _stage(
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
                local = _leave_out(local, weights, left_out + 2 * token, SHAPE[7])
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
def _leave_out(local: Value, weights: Value, left_out: Value, MOST_LATE: constexpr) -> Value:
    is_late = local >= _FIRST_LATE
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


def combine(partials: Sequence[Tensor], staged: Staged, out: Tensor) -> None:
    tokens, hidden = out.shape
    rows, pitch = partials[0].shape
    _combine[tokens, parts(hidden, SUM_WIDTH)](
        tuple(partials),
        staged.factors,
        staged.quiet,
        rows,
        out,
        rows // tokens,
        hidden,
        pitch,
        SUM_WIDTH,
        **FUSED,
    )


@kernel("rows")
def _combine(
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
