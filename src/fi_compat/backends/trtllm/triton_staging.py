"""`staging` in one launch before FlashInfer's calls and one after them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fi_compat.backends.trtllm import row_scaled, staging
from fi_compat.backends.trtllm.staging import Staged
from fi_compat.kernels.common import select_experts
from fi_compat.kernels.common.configs import QUANTIZE_BLOCKS, SUM_WIDTH
from fi_compat.kernels.common.language import (
    FUSED,
    power_of_two,
)
from fi_compat.kernels.common.launching import broadcast_strides
from fi_compat.kernels.trtllm.staging import combine_rows, stage_rows
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.tensors import Batch, ExpertTensors, is_plain
from fi_compat.versions.trtllm.call_setup import FIRST_LATE, CallSetup
from fi_compat.versions.trtllm.remedies import Remedy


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
        stage_rows[tokens * (1 + programs),](
            *select_experts.inputs(spec, tensors, batch),
            **select_experts.constants(spec, batch),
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
                FIRST_LATE,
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


def combine(partials: Sequence[Tensor], staged: Staged, out: Tensor) -> None:
    tokens, hidden = out.shape
    rows, pitch = partials[0].shape
    combine_rows[tokens, parts(hidden, SUM_WIDTH)](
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
