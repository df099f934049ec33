"""Runs a batch in fp32 PyTorch, expert by expert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fi_compat.backends import layouts
from fi_compat.backends.base import Extra, Runner
from fi_compat.backends.tensors import Batch, ExpertTensors, fp32_scales, present
from fi_compat.numerics import activations, codecs
from fi_compat.spec import LayerSpec


@dataclass(frozen=True)
class ReferenceRunner(Runner):
    spec: LayerSpec
    rounds: bool = False
    """Round activations with the static scales, as the per-tensor and NVFP4 kernels do."""
    native: bool = False
    """FlashInfer routes the logits, and so puts a weight on the input after that is rounded."""

    def __call__(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra = None
    ) -> Tensor:
        with torch.autocast(batch.x.device.type, enabled=False):
            total = self._in_fp32(tensors, batch)
        return (batch.new_output() if out is None else out).copy_(total)

    def _in_fp32(self, tensors: ExpertTensors, batch: Batch) -> Tensor:
        spec, format = self.spec, self.spec.format
        weights, ids = batch.choice(spec, tensors.router_bias)
        local = tensors.places_of(ids, spec)
        x = codecs.dequantize(format, batch.x, None if batch.x_scale is None else batch.x_scale.T)
        on_input = spec.routing.weight_on_input
        weighted_first = on_input and not (self.native and batch.logits is not None)
        input_scale, hidden_scale = tensors.first.input_scale, tensors.second.input_scale
        input_step = 1.0 if input_scale is None else input_scale
        if self.rounds and not weighted_first and batch.x.itemsize > 1:
            x = codecs.rounded(format, x, input_step)

        total = torch.zeros_like(x)
        for expert in torch.unique(local[local >= 0]).tolist():
            tokens, places = (local == expert).nonzero(as_tuple=True)
            weight = weights[tokens, places, None].float()
            inputs = x[tokens] * weight if on_input else x[tokens]
            if self.rounds and weighted_first:
                inputs = codecs.rounded(format, inputs, input_step)
            gate, up, down = _matrices(spec, tensors.of_experts(slice(expert, expert + 1)))
            hidden = activations.apply(spec.activation, inputs @ gate.T, inputs @ up.T)
            if self.rounds:
                step = 1.0 if hidden_scale is None else hidden_scale[expert]
                hidden = codecs.rounded(format, hidden, step)
            result = hidden @ down.T
            total.index_add_(0, tokens, result if on_input else result * weight)
        return total


def _matrices(spec: LayerSpec, one: ExpertTensors) -> list[Tensor]:
    """Return the gate, up and down matrices of a single expert, in fp32."""
    layout, first, second = spec.layout, one.first, one.second

    def in_order(gate_up: Tensor, down: Tensor) -> list[Tensor]:
        gate, up = layouts.read(gate_up, layout, gated=True).chunk(2)
        return [gate, up, layouts.read(down, layout, gated=False)]

    def dequantized(scales: list[Tensor]) -> list[Tensor]:
        pairs = zip(in_order(first.values[0], second.values[0]), scales, strict=True)
        return [codecs.dequantize(spec.format, *each) for each in pairs]

    if codecs.scale_type(spec.format) == torch.float32:
        return dequantized([each[0] for each in fp32_scales(one, spec)])
    stored = present(first.scale)[0], present(second.scale)[0]
    matrices = dequantized(
        in_order(*(map(layouts.unswizzle, stored) if layout.shuffle else stored))
    )
    factors = first.gate_global_scale, first.global_scale, second.global_scale
    for matrix, factor in zip(matrices, factors, strict=True):
        if factor is not None:
            matrix *= factor[0]
    return matrices
