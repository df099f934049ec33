"""Looks through a layer's values for those that meet a defect. These read the device."""

import torch
from torch import Tensor

from fi_compat.backends.base import Review
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec
from fi_compat.tensors import ExpertTensors, layouts
from fi_compat.tensors.scale_factors import fp32_scales
from fi_compat.versions.trtllm.defect import Call
from fi_compat.versions.trtllm.defects import DEFECTS

# A block whose largest gate weight times up weight is below this can underflow to all zeros.
_DEAD = 1e-22


def review(call: Call, tensors: ExpertTensors) -> Review:
    if call.setup.repairs(call.spec):
        dead = dead_blocks(tensors, call.spec)
        # Weights that are dead throughout only hold the place of those to come.
        if dead.any() and not dead.all():
            return Review(
                "zero-block-nan: these weights have all-zero blocks, which give NaN before 0.6.2, "
                "and computing those rows again is slow"
            )
    return Review()


def dead_blocks(tensors: ExpertTensors, spec: LayerSpec) -> Tensor:
    """Flag [E, I / 128]: the blocks of intermediate values that are zero for every token."""
    gate_scale, up_scale, _ = fp32_scales(tensors, spec)
    matrices = tensors.first.values
    largest = torch.stack([_largest_in_blocks(stored, spec) for stored in matrices])
    # All experts' rows form one matrix.
    gate, up = (
        fp8.dequantize(half.flatten(0, 1).view(fp8.DTYPE), scale.abs().flatten(0, 1)).amax(-1)
        for half, scale in zip(largest.chunk(2, dim=1), (gate_scale, up_scale), strict=True)
    )
    padding = 0, -spec.intermediate % BLOCK
    products = torch.nn.functional.pad((gate * up).view(len(matrices), -1), padding)
    return products.view(len(matrices), -1, BLOCK).amax(-1) < _DEAD


def _largest_in_blocks(stored: Tensor, spec: LayerSpec) -> Tensor:
    """The largest magnitudes of one expert's first matrix, as FP8 bytes in [2 I, K / 128]."""
    # Without its sign bit, an FP8 byte orders as its magnitude does.
    magnitudes = layouts.read(stored, spec.layout, gated=True).view(torch.uint8) & 0x7F
    return magnitudes.view(len(magnitudes), -1, BLOCK).amax(-1)


def with_tiny_scales(call: Call, tensors: ExpertTensors) -> list[int]:
    """The experts with scales in the range that is reported to cost accuracy, most such first.

    Far smaller scales belong to dead blocks.
    """
    if not DEFECTS["tiny-scales"].affects(call):
        return []
    scales = torch.cat([each.flatten(1) for each in fp32_scales(tensors, call.spec)], dim=1)
    counts, experts = ((scales > 1e-12) & (scales < 1e-7)).sum(1).sort(descending=True, stable=True)
    flagged: list[int] = experts[counts > 0].tolist()
    return flagged
