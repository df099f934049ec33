"""FP8 weights with one scale per output row."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from fi_compat import checks
from fi_compat.numerics import fp8
from fi_compat.spec.formats import PER_CHANNEL_FP8
from fi_compat.weights.base import Keywords, Weights, check_floats, scales_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, eq=False, repr=False)
class PerChannelFp8Weights(Weights):
    """Scales are [E, 2I] and [E, H]. Activations are scaled dynamically, token by token."""

    _format = PER_CHANNEL_FP8
    _inner_scales = ("gate_up_scale",)

    @classmethod
    def quantize(
        cls, gate_up: Tensor, down: Tensor, **keywords: "Unpack[Keywords]"
    ) -> "PerChannelFp8Weights":
        """Quantise float weights."""
        check_floats(gate_up, down, keywords)
        gate_up, gate_up_scale = fp8.quantize_experts(gate_up, 1, gate_up.shape[2])
        down, down_scale = fp8.quantize_experts(down, 1, down.shape[2])
        return cls(
            gate_up,
            gate_up_scale[..., 0],
            down,
            down_scale[..., 0],
            **keywords,
        )

    def _check_scale_shapes(self) -> None:
        for name, values in (("gate_up", self.gate_up), ("down", self.down)):
            scale, shape = scales_of(self)[f"{name}_scale"], values.shape[:2]
            if scale.shape not in (shape, (*shape, 1)):
                expected = f"{list(shape)}, that is one scale per row of {name}"
                raise checks.wrong_shape(f"{name}_scale", scale, expected)
