"""`repair`, in one launch each."""

from torch import Tensor

from fi_compat.backends.trtllm.staging import Staged
from fi_compat.kernels.common import select_experts
from fi_compat.kernels.common.language import (
    FUSED,
    power_of_two,
)
from fi_compat.kernels.common.launching import broadcast_strides
from fi_compat.kernels.trtllm.repair import complete_rows, repair_rows
from fi_compat.spec import BLOCK, LayerSpec
from fi_compat.tensors import Batch, ExpertTensors
from fi_compat.tensors.scale_factors import fp32_scales


def repair(
    spec: LayerSpec, tensors: ExpertTensors, batch: Batch, out: Tensor, was_needed: Tensor | None
) -> None:
    x_scale_step, x_scale_stride = broadcast_strides(batch.x_scale)
    repair_rows[len(out),](
        *select_experts.inputs(spec, tensors, batch),
        **select_experts.constants(spec, batch),
        x=batch.x,
        x_strides=batch.x.stride(),
        x_scale=batch.x_scale,
        x_scale_step=x_scale_step,
        x_scale_stride=x_scale_stride,
        out=out,
        was_needed=was_needed,
        **_experts(spec, tensors),
    )


def add_left_out(spec: LayerSpec, tensors: ExpertTensors, staged: Staged, out: Tensor) -> None:
    complete_rows[len(out),](
        staged.left_out, staged.x, staged.x_scale, len(out), out, **_experts(spec, tensors)
    )


def _experts(spec: LayerSpec, tensors: ExpertTensors) -> dict[str, object]:
    gate_scale, up_scale, down_scale = fp32_scales(tensors, spec)
    return {
        "gate_up": tensors.first.values,
        "gate_scale": gate_scale,
        "up_scale": up_scale,
        "down": tensors.second.values,
        "down_scale": down_scale,
        "HIDDEN": spec.hidden,
        "INNER": spec.intermediate,
        "BLOCKS_WIDE": power_of_two(spec.hidden // BLOCK),
        "UP_FIRST": spec.layout.up_first,
        "SHUFFLE": spec.layout.shuffle,
        "BLOCKED": spec.layout.blocked,
        "num_warps": 8,
        "num_stages": 1,
        **FUSED,
    }
