"""The reference backend: fp32 PyTorch on dequantised weights. The oracle, and the CPU path."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fi_compat import fp8, microscaling, selection
from fi_compat.backends import layouts
from fi_compat.backends.pack import Batch, Pack, layout_of, scale_tiles, with_scales_in_order
from fi_compat.spec import LayerSpec


@dataclass(frozen=True)
class ReferenceRunner:
    spec: LayerSpec
    rounds: bool = False
    """Round activations with the static scales, as the per-tensor and NVFP4 kernels do."""
    native: bool = False
    """FlashInfer routes the logits, and so puts a weight on the input after that is rounded."""

    def __call__(self, pack: Pack, batch: Batch, out: Tensor | None) -> Tensor:
        with torch.autocast(batch.x.device.type, enabled=False):
            total = self._in_fp32(with_scales_in_order(pack, self.spec), batch)
        return (batch.new_output() if out is None else out).copy_(total)

    def _in_fp32(self, pack: Pack, batch: Batch) -> Tensor:
        spec = self.spec
        weights, ids = chosen(spec, pack, batch)
        local = ids.long() - spec.expert_offset
        x, on_input = _input_values(spec, batch), spec.routing.weight_on_input
        weighted_first = on_input and not (self.native and batch.logits is not None)
        input_step = 1.0 if pack.input_scale is None else pack.input_scale
        if self.rounds and not weighted_first and batch.x.itemsize > 1:
            x = self._rounded(x, input_step)

        total = torch.zeros_like(x)
        for expert in torch.unique(local[(local >= 0) & (local < spec.local_experts)]).tolist():
            tokens, places = (local == expert).nonzero(as_tuple=True)
            weight = weights[tokens, places, None].float()
            inputs = x[tokens] * weight if on_input else x[tokens]
            if self.rounds and weighted_first:
                inputs = self._rounded(inputs, input_step)
            gate, up, down = _matrices(spec, pack, expert)
            hidden = torch.nn.functional.silu(inputs @ gate.T) * (inputs @ up.T)
            if self.rounds:
                step = 1.0 if pack.hidden_scale is None else pack.hidden_scale[expert]
                hidden = self._rounded(hidden, step)
            result = hidden @ down.T
            total.index_add_(0, tokens, result if on_input else result * weight)
        return total

    def _rounded(self, values: Tensor, step: Tensor | float) -> Tensor:
        if self.spec.format == "nvfp4":
            return microscaling.dequantize_nvfp4(*microscaling.quantize_nvfp4(values, step), step)
        return fp8.cast(values / step).float() * step


def _input_values(spec: LayerSpec, batch: Batch) -> Tensor:
    """Return what the batch's `x` stands for, in fp32."""
    if batch.x_scale is None:
        return batch.x.float()
    return _dequantized(spec, batch.x, batch.x_scale.T)


def _dequantized(spec: LayerSpec, values: Tensor, scales: Tensor) -> Tensor:
    if spec.format == "nvfp4":
        return microscaling.dequantize_nvfp4(values, scales.view(fp8.DTYPE), 1.0)
    if spec.format == "mxfp8":
        return microscaling.dequantize_mxfp8(values, scales)
    return fp8.dequantize(values, scales)


def _matrices(spec: LayerSpec, pack: Pack, expert: int) -> list[Tensor]:
    """Return one expert's gate, up and down matrices in fp32."""
    layout = layout_of(spec)

    def in_order(first: Tensor, second: Tensor) -> list[Tensor]:
        gate, up = layouts.read(first, layout, gated=True).chunk(2)
        return [gate, up, layouts.read(second, layout, gated=False)]

    if spec.format in ("mxfp8", "nvfp4"):
        stored = pack.s1[expert], pack.s2[expert]
        scales = in_order(*(map(layouts.unswizzle, stored) if layout.shuffle else stored))
    else:
        scales = [each[expert] for each in scale_tiles(pack, spec)]
    values = in_order(pack.w1[expert], pack.w2[expert])
    matrices = [_dequantized(spec, *each) for each in zip(values, scales, strict=True)]
    for matrix, factors in zip(matrices, (pack.g1_gate, pack.g1, pack.g2), strict=True):
        if factors is not None:
            matrix *= factors[expert]
    return matrices


def chosen(spec: LayerSpec, pack: Pack, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the batch's weights and ids, routing its logits if it has none."""
    if batch.logits is not None:
        return selection.select(spec.routing, batch.logits, pack.bias)
    assert batch.weights is not None
    assert batch.ids is not None
    return batch.weights, batch.ids
