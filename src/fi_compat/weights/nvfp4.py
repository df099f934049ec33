"""FP4 weights with an FP8 scale per 16 values of a row, and an fp32 scale per matrix."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError
from fi_compat.numerics import activations, fp8, microscaling
from fi_compat.numerics.precision import without_autocast
from fi_compat.spec.activations import SWIGLU, halves, terms_of
from fi_compat.spec.formats import NVFP4, NVFP4_GROUP
from fi_compat.weights.base import (
    Keywords,
    Weights,
    check_floats,
    check_multiples,
    check_scales_by_expert,
    check_tiled_scales,
    scales_of,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, eq=False, repr=False)
class Nvfp4Weights(Weights):
    """Values are uint8 [E, 2I, H / 2] and [E, H, I / 2], an even element in the low nibble.

    Scales are e4m3, [E, 2I, H / 16] and [E, H, I / 16]. Each global or input scale is one value or
    [E], and `gate_up_global_scale` may be [E, 2]: the gate's, then up's. All of them multiply, as
    ModelOpt's do: amax / (6 x 448). Those of compressed-tensors are the reciprocals.
    """

    gate_up_global_scale: Tensor
    down_global_scale: Tensor
    _: KW_ONLY
    input_scale: Tensor | None = None
    down_input_scale: Tensor | None = None

    _format = NVFP4

    @classmethod
    def quantize(
        cls,
        gate_up: Tensor,
        down: Tensor,
        *,
        sample: Tensor | None = None,
        **keywords: "Unpack[Keywords]",
    ) -> "Nvfp4Weights":
        """Quantise float weights, with separate gate and up scales unless SwiGLU has a limit.

        FlashInfer's kernel needs input scales. They are calibrated on `sample`, typical inputs
        [..., H]. Activations larger than the sample's saturate.
        """
        activation = check_floats(gate_up, down, keywords)
        check_multiples(down.shape[1], down.shape[2], NVFP4)
        input_scales = (None, None) if sample is None else _calibrate(gate_up, sample, keywords)
        parts = 1 if "limit" in terms_of(activation) else halves(activation)
        gate_up, gate_up_scale, gate_up_global_scale = _quantize(gate_up, parts)
        down, down_scale, down_global_scale = _quantize(down, parts=1)
        return cls(
            gate_up,
            gate_up_scale,
            down,
            down_scale,
            gate_up_global_scale,
            down_global_scale[:, 0],
            input_scale=input_scales[0],
            down_input_scale=input_scales[1],
            **keywords,
        )

    def _check_scale_shapes(self) -> None:
        check_tiled_scales(self)
        scales = scales_of(self)
        coarse = {name: scales[name] for name in scales if name not in self._inner_scales}
        check_scales_by_expert(self, coarse)


@without_autocast()
def _calibrate(gate_up: Tensor, sample: Tensor, keywords: Keywords) -> tuple[Tensor, Tensor]:
    """Run every expert on every token, since the routing is not known here."""
    hidden = gate_up.shape[2]
    checks.tensor("sample", sample, checks.FLOATS, device=gate_up.device)
    if sample.shape[-1:] != (hidden,) or not sample.numel():
        raise checks.wrong_shape("sample", sample, f"[..., {hidden}] with at least one token")
    x = sample.detach().reshape(-1, hidden).float()
    if not (x.isfinite().all() and x.any()):
        raise InputError("sample is all zeros, or holds NaN or Inf; expected typical inputs.")
    activation, bias = keywords.get("activation", SWIGLU), keywords.get("gate_up_bias")
    if bias is not None:
        meaning = "a value for each row of gate_up"
        checks.tensor("gate_up_bias", bias, checks.FLOATS, gate_up.shape[:2], meaning, x.device)
    largest = []
    for expert, matrix in enumerate(gate_up.detach()):
        first = x @ matrix.float().T + (0 if bias is None else bias[expert].detach())
        inner = activations.apply(type(activation), first, **terms_of(activation))
        largest.append(inner.abs().max())
    scale_for = microscaling.nvfp4_global_scale
    return scale_for(x.abs().max()), scale_for(torch.stack(largest))


def _quantize(weights: Tensor, parts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give each of a matrix's `parts` stacks of rows its own global scale."""
    experts, rows, columns = weights.shape
    values = weights.new_empty((experts, rows, columns // 2), dtype=torch.uint8)
    scales = weights.new_empty((experts, rows, columns // NVFP4_GROUP), dtype=fp8.DTYPE)
    global_scales = weights.new_empty((experts, parts), dtype=torch.float32)
    for expert, matrix in enumerate(weights.detach()):
        largest = matrix.abs().reshape(parts, -1).amax(-1)
        global_scales[expert] = microscaling.nvfp4_global_scale(largest)
        by_row = global_scales[expert].repeat_interleave(rows // parts)[:, None]
        values[expert], scales[expert] = microscaling.quantize_nvfp4(matrix, by_row)
    return values, scales, global_scales
