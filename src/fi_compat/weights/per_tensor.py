"""FP8 weights with one scale per matrix."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from fi_compat.numerics import fp8
from fi_compat.spec.formats import PER_TENSOR_FP8
from fi_compat.weights.base import (
    Keywords,
    Weights,
    check_floats,
    check_scales_by_expert,
    scales_of,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, eq=False, repr=False)
class PerTensorFp8Weights(Weights):
    """Each scale is one value or [E]. `gate_up_scale` may be [E, 2]: the gate's, then up's.

    A static checkpoint also has the scales of the two GEMMs' inputs, `input_scale` and
    `down_input_scale`. Without them activations are scaled dynamically.
    """

    _: KW_ONLY
    input_scale: Tensor | None = None
    down_input_scale: Tensor | None = None

    _format = PER_TENSOR_FP8
    _inner_scales = ()

    @classmethod
    def quantize(
        cls, gate_up: Tensor, down: Tensor, **keywords: "Unpack[Keywords]"
    ) -> "PerTensorFp8Weights":
        """Quantise float weights, with separate gate and up scales and dynamic activations."""
        check_floats(gate_up, down, keywords)
        _, hidden, intermediate = down.shape
        gate_up, gate_up_scale = fp8.quantize_experts(gate_up, intermediate, hidden)
        down, down_scale = fp8.quantize_experts(down, hidden, intermediate)
        return cls(
            gate_up,
            gate_up_scale[..., 0],
            down,
            down_scale[:, 0, 0],
            **keywords,
        )

    def _check_scale_shapes(self) -> None:
        check_scales_by_expert(self, scales_of(self))
