"""FP8 weights with a power-of-two scale per 32 values of a row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.numerics import fp8, microscaling
from fi_compat.spec.formats import MXFP8, MXFP8_GROUP
from fi_compat.weights.base import (
    Weights,
    check_multiples,
    check_pair,
    check_tiled_scales,
    scales_of,
)


@dataclass(frozen=True, eq=False, repr=False)
class Mxfp8Weights(Weights):
    """Scales are E8M0, as uint8 or float8_e8m0fnu: [E, 2I, H / 32] and [E, H, I / 32]."""

    _format = MXFP8

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, scale in scales_of(self).items():
            object.__setattr__(self, name, scale.view(torch.uint8))

    @classmethod
    def quantize(
        cls,
        gate_up: Tensor,
        down: Tensor,
        *,
        num_experts: int | None = None,
        expert_offset: int = 0,
    ) -> "Mxfp8Weights":
        """Quantise float weights."""
        check_pair(gate_up, down, checks.FLOATS)
        check_multiples(down.shape[1], down.shape[2], MXFP8)
        return cls(
            *_quantize(gate_up),
            *_quantize(down),
            num_experts=num_experts,
            expert_offset=expert_offset,
        )

    def _check_scale_shapes(self) -> None:
        check_tiled_scales(self)


def _quantize(weights: Tensor) -> tuple[Tensor, Tensor]:
    experts, rows, columns = weights.shape
    values = weights.new_empty(weights.shape, dtype=fp8.DTYPE)
    scales = weights.new_empty((experts, rows, columns // MXFP8_GROUP), dtype=torch.uint8)
    for expert, matrix in enumerate(weights.detach()):
        values[expert], scales[expert] = microscaling.quantize_mxfp8(matrix)
    return values, scales
