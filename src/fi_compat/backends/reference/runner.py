"""Runs a batch in fp32 PyTorch, expert by expert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fi_compat.backends.base import Extra, Runner
from fi_compat.numerics import activations, codecs
from fi_compat.numerics.precision import without_autocast
from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import halves
from fi_compat.tensors import Batch, ExpertTensors, layouts, present, scale_factors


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
        with without_autocast():
            total = self._in_fp32(tensors, batch)
        result = batch.new_output() if out is None else out
        result.detach().copy_(total)  # Only so can an inference tensor be written in any mode.
        return result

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

        total, terms = torch.zeros_like(x), scale_factors.terms(tensors, spec)._asdict()
        for expert in torch.unique(local[local >= 0]).tolist():
            tokens, places = (local == expert).nonzero(as_tuple=True)
            weight = weights[tokens, places, None].float()
            inputs = x[tokens] * weight if on_input else x[tokens]
            if self.rounds and weighted_first:
                inputs = codecs.rounded(format, inputs, input_step)
            *first, down = _matrices(spec, tensors.of_experts(slice(expert, expert + 1)))
            own = {name: each[expert] for name, each in terms.items() if each is not None}
            first_bias, down_bias = own.pop("gate_up_bias", 0), own.pop("down_bias", 0)
            products = torch.cat([inputs @ each.T for each in first], dim=1) + first_bias
            hidden = activations.apply(spec.activation, products, **own)
            if self.rounds:
                step = 1.0 if hidden_scale is None else hidden_scale[expert]
                hidden = codecs.rounded(format, hidden, step)
            result = hidden @ down.T + down_bias
            total.index_add_(0, tokens, result if on_input else result * weight)
        return total


def _matrices(spec: LayerSpec, one: ExpertTensors) -> list[Tensor]:
    """Return a single expert's gate, up and down matrices in fp32, or without a gate two."""
    layout, first, second, gated = spec.layout, one.first, one.second, spec.activation.gated
    step = 1 if gated else 2  # Of gate, up and down.

    def in_order(gate_up: Tensor, down: Tensor) -> list[Tensor]:
        split = layouts.read(gate_up, layout, gated).chunk(halves(spec.activation))
        return [*split, layouts.read(down, layout, gated=False)]

    def dequantized(scales: list[Tensor]) -> list[Tensor]:
        pairs = zip(in_order(first.values[0], second.values[0]), scales, strict=True)
        return [codecs.dequantize(spec.format, *each) for each in pairs]

    if codecs.scale_type(spec.format) == torch.float32:
        return dequantized([each[0] for each in scale_factors.fp32_scales(one, spec)[::step]])
    stored = present(first.scale)[0], present(second.scale)[0]
    matrices = dequantized(
        in_order(*(map(layouts.unswizzle, stored) if layout.shuffle else stored))
    )
    for matrix, factor in zip(
        matrices, scale_factors.global_scales(one, spec)[::step], strict=True
    ):
        if factor is not None:
            matrix *= factor[0]
    return matrices
