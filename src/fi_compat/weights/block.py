"""FP8 weights with one scale per 128 x 128 block."""

from dataclasses import dataclass

from torch import Tensor

from fi_compat import checks, fp8
from fi_compat.errors import InputError
from fi_compat.spec import BLOCK
from fi_compat.weights.base import Weights, check_pair


@dataclass(frozen=True, eq=False, repr=False)
class BlockFp8Weights(Weights):
    """Scales are [E, 2I / 128, H / 128] and [E, H / 128, I / 128]: Qwen3, DeepSeek-V3, Kimi-K2."""

    _format = "block"

    @classmethod
    def quantize(
        cls,
        gate_up: Tensor,
        down: Tensor,
        *,
        num_experts: int | None = None,
        expert_offset: int = 0,
    ) -> "BlockFp8Weights":
        """Quantise float weights."""
        check_pair(gate_up, down, checks.FLOATS)
        _check_whole_blocks(down)
        return cls(
            *fp8.quantize_experts(gate_up, BLOCK, BLOCK),
            *fp8.quantize_experts(down, BLOCK, BLOCK),
            num_experts=num_experts,
            expert_offset=expert_offset,
        )

    def _check_scale_shapes(self) -> None:
        _check_whole_blocks(self.down)
        for name, values in (("gate_up", self.gate_up), ("down", self.down)):
            experts, rows, columns = values.shape
            shape = experts, rows // BLOCK, columns // BLOCK
            meaning = f"one scale per {BLOCK} x {BLOCK} block of {name}"
            scale = self._scales()[f"{name}_scale"]
            checks.tensor(f"{name}_scale", scale, checks.FLOATS, shape, meaning)


def _check_whole_blocks(down: Tensor) -> None:
    _, hidden, intermediate = down.shape
    if hidden % BLOCK or intermediate % BLOCK:
        raise InputError(
            f"gate_up and down have hidden size {hidden} and intermediate size {intermediate}; "
            f"block FP8 expects multiples of {BLOCK}. Pad them with zeros."
        )
