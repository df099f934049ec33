"""FP8 weights with one scale per 128 x 128 block."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK
from fi_compat.spec.formats import BLOCK_FP8
from fi_compat.weights.base import (
    Keywords,
    Weights,
    check_floats,
    check_multiples,
    check_tiled_scales,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, eq=False, repr=False)
class BlockFp8Weights(Weights):
    """Scales are [E, 2I / 128, H / 128] and [E, H / 128, I / 128]: Qwen3, DeepSeek-V3, Kimi-K2."""

    _format = BLOCK_FP8

    @classmethod
    def quantize(
        cls, gate_up: Tensor, down: Tensor, **keywords: "Unpack[Keywords]"
    ) -> "BlockFp8Weights":
        """Quantise float weights."""
        check_floats(gate_up, down, keywords)
        check_multiples(down.shape[1], down.shape[2], BLOCK_FP8)
        return cls(
            *fp8.quantize_experts(gate_up, BLOCK, BLOCK),
            *fp8.quantize_experts(down, BLOCK, BLOCK),
            **keywords,
        )

    def _check_scale_shapes(self) -> None:
        check_tiled_scales(self)
