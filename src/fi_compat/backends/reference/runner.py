"""Runs a batch in fp32 PyTorch, expert by expert."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fi_compat.backends.base import Extra, Runner
from fi_compat.numerics import activations, codecs
from fi_compat.numerics.precision import without_autocast
from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import halves
from fi_compat.spec.layouts import CHECKPOINT
from fi_compat.tensors import Batch, ExpertTensors, layouts, present, scale_factors

_WEIGHTS_AT_ONCE = {"cuda": 2**25, "cpu": 2**19}
"""Small experts are dequantised together. On a GPU, launches would otherwise take all the time."""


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
        found = torch.unique(local[local >= 0], return_counts=True)
        experts, counts = (each.tolist() for each in found)
        pairs = local.flatten().argsort(stable=True)[local.numel() - sum(counts) :]
        for expert, tokens, weight, (first, down) in zip(
            experts,
            torch.split(pairs // local.shape[1], counts),
            torch.split(weights.reshape(-1, 1)[pairs].float(), counts),
            _each_experts_matrices(spec, tensors, experts),
            strict=True,
        ):
            inputs = x[tokens] * weight if on_input else x[tokens]
            if self.rounds and weighted_first:
                inputs = codecs.rounded(format, inputs, input_step)
            own = {name: each[expert] for name, each in terms.items() if each is not None}
            first_bias, down_bias = own.pop("gate_up_bias", None), own.pop("down_bias", None)
            products = _linear(inputs, first, first_bias)
            hidden = activations.apply(spec.activation, products, **own)
            if self.rounds:
                step = 1.0 if hidden_scale is None else hidden_scale[expert]
                hidden = codecs.rounded(format, hidden, step)
            result = _linear(hidden, down, down_bias)
            total.index_add_(0, tokens, result if on_input else result * weight)
        return total


def _linear(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    products = rows @ matrix.T
    return products if bias is None else products + bias


def _each_experts_matrices(
    spec: LayerSpec, tensors: ExpertTensors, experts: list[int]
) -> Iterator[tuple[Tensor, ...]]:
    """Each one's two matrices in fp32, with the gate's rows before the up rows."""
    size = spec.hidden * (spec.first_rows + spec.intermediate)
    count = max(1, _WEIGHTS_AT_ONCE.get(tensors.device.type, 0) // size)
    listed = torch.tensor(experts, dtype=torch.long, device=tensors.device)
    for start in range(0, len(experts), count):
        *first, down = _matrices(spec, tensors, listed[start : start + count])
        first = [torch.cat(first, dim=1)]
        yield from zip(*first, down, strict=True)


def _matrices(spec: LayerSpec, tensors: ExpertTensors, experts: Tensor) -> list[Tensor]:
    """Return these experts' gate, up and down matrices in fp32, or without a gate two of them."""
    layout, first, second, gated = spec.layout, tensors.first, tensors.second, spec.activation.gated
    step = 1 if gated else 2  # Of gate, up and down.

    def picked(by_expert: Tensor) -> Tensor:
        data = by_expert.view(torch.uint8) if by_expert.itemsize == 1 else by_expert
        return data.index_select(0, experts).view(by_expert.dtype)

    def read(stored: Tensor, gated: bool) -> Tensor:
        shape = stored.shape[-2], stored[0].numel() // stored.shape[-2]
        return stored if layout == CHECKPOINT else layouts.unwrite(stored, layout, gated, shape)

    def in_order(gate_up: Tensor, down: Tensor) -> list[Tensor]:
        return [*read(gate_up, gated).chunk(halves(spec.activation), 1), read(down, gated=False)]

    def dequantized(scales: list[Tensor]) -> list[Tensor]:
        pairs = zip(in_order(picked(first.values), picked(second.values)), scales, strict=True)
        stacked = (
            codecs.dequantize(spec.format, values.flatten(0, 1), scale.flatten(0, 1))
            for values, scale in pairs
        )
        return [torch.unflatten(each, 0, (len(experts), -1)) for each in stacked]

    if codecs.scale_type(spec.format) == torch.float32:
        return dequantized([*map(picked, scale_factors.fp32_scales(tensors, spec)[::step])])
    stored = picked(present(first.scale)), picked(present(second.scale))
    matrices = dequantized(
        in_order(*(map(layouts.unswizzle, stored) if layout.shuffle else stored))
    )
    for matrix, factor in zip(
        matrices, scale_factors.global_scales(tensors, spec)[::step], strict=True
    ):
        if factor is not None:
            matrix *= picked(factor)[:, None, None]
    return matrices
