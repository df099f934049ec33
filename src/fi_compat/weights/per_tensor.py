"""FP8 weights with one scale per matrix."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from fi_compat import checks
from fi_compat.numerics import fp8
from fi_compat.spec.formats import PER_TENSOR_FP8
from fi_compat.weights.base import Weights, check_pair, check_scales_by_expert, scales_of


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
        cls,
        gate_up: Tensor,
        down: Tensor,
        *,
        num_experts: int | None = None,
        expert_offset: int = 0,
    ) -> "PerTensorFp8Weights":
        """Quantise float weights, with separate gate and up scales and dynamic activations."""
        check_pair(gate_up, down, checks.FLOATS)
        _, hidden, intermediate = down.shape
        gate_up, gate_up_scale = fp8.quantize_experts(gate_up, intermediate, hidden)
        down, down_scale = fp8.quantize_experts(down, hidden, intermediate)
        return cls(
            gate_up,
            gate_up_scale[..., 0],
            down,
            down_scale[:, 0, 0],
            num_experts=num_experts,
            expert_offset=expert_offset,
        )

    def _check_scale_shapes(self) -> None:
        check_scales_by_expert(scales_of(self), len(self.gate_up))
