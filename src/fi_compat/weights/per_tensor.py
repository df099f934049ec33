"""FP8 weights with one scale per matrix."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from fi_compat import checks, fp8
from fi_compat.errors import InputError
from fi_compat.weights.base import Weights, check_pair


@dataclass(frozen=True, eq=False, repr=False)
class PerTensorFp8Weights(Weights):
    """Each scale is one value or [E]. `gate_up_scale` may be [E, 2]: the gate's, then up's.

    A static checkpoint also has the scales of the two GEMMs' inputs, `input_scale` and
    `down_input_scale`. Without them activations are scaled dynamically.
    """

    _: KW_ONLY
    input_scale: Tensor | None = None
    down_input_scale: Tensor | None = None

    _format = "per-tensor"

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
        experts = len(self.gate_up)
        for name, scale in self._scales().items():
            widths = (1, 2) if name == "gate_up_scale" else (1,)
            by_expert = scale.shape[:1] == (experts,) and scale.numel() // experts in widths
            if scale.numel() != 1 and not by_expert:
                pairs = f" or [{experts}, 2]" if len(widths) > 1 else ""
                raise checks.wrong_shape(name, scale, f"a single value or [{experts}]{pairs}")
        if (self.input_scale is None) != (self.down_input_scale is None):
            raise InputError(
                "Only one of input_scale and down_input_scale is given; expected both, for static "
                "activation scales, or neither, for dynamic ones."
            )
