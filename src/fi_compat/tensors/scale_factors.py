"""A layer's scales and terms as the arithmetic has them, for the backends that do not repack.

For a checkpoint's tensors these are views. A drop-in call's come in FlashInfer's order and units,
and take a few small operations.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import USUAL_STEP_LIMIT, SwiGLUStep, halves
from fi_compat.tensors import ExpertTensors, layouts, present


class Terms(NamedTuple):
    """All are by expert. In a drop-in call, up values are in other units than the gate's."""

    gate_up_bias: Tensor | None = None
    alpha: Tensor | None = None
    beta: Tensor | None = None
    limit: Tensor | None = None
    up_limit: Tensor | None = None
    down_bias: Tensor | None = None


Scales = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of the gate, up and down matrices."""
_NO_TERMS = Terms()


def global_scales(tensors: ExpertTensors, spec: LayerSpec) -> Scales:
    """Each is [E]."""
    gate, up = tensors.first.gate_global_scale, tensors.first.global_scale
    if not spec.activation.gated and spec.drop_in and gate is not None:
        # FlashInfer multiplies by `up` after squaring.
        gate = up = gate * present(up).sqrt()
    return gate, up, tensors.second.global_scale


def fp32_scales(tensors: ExpertTensors, spec: LayerSpec) -> tuple[Tensor, Tensor, Tensor]:
    """The gate, up and down scales of a format with fp32 scales, as [E, down, across]."""
    first, second, layout = tensors.first, tensors.second, spec.layout
    factors = global_scales(tensors, spec)
    if first.scale is None or second.scale is None:
        gate, up, down = (present(each)[:, None, None] for each in factors)
    elif layout.interleaved:
        both, down = (layouts.unshuffle(s, layout.shuffle) for s in (first.scale, second.scale))
        by_row = (both[:, 1::2], both[:, 0::2]) if spec.activation.gated else (both, both)
        gate, up, down = (
            (rows * present(factor)[:, None])[..., None]
            for rows, factor in zip((*by_row, down), factors, strict=True)
        )
    else:
        both, down = (s if s.ndim == 3 else s[..., None] for s in (first.scale, second.scale))
        split = both.chunk(halves(spec.activation), dim=1)[:: -1 if layout.up_first else 1]
        gate, up = split[0], split[-1]
    return gate, up, down


def terms(tensors: ExpertTensors, spec: LayerSpec) -> Terms:
    first, second = tensors.first, tensors.second
    has_usual_limit = spec.activation is SwiGLUStep and "limit" not in spec.terms
    if not (spec.terms or has_usual_limit):
        return _NO_TERMS
    if not spec.drop_in:
        return Terms(first.bias, first.alpha, first.beta, first.limit, first.limit, second.bias)
    gate, up, down = global_scales(tensors, spec)
    row_bias = down_bias = None
    if first.raw_bias is not None:
        split = _in_order(first.raw_bias, spec, spec.activation.gated)
        pairs = zip(split.chunk(halves(spec.activation), dim=1), (gate, up), strict=False)
        row_bias = torch.cat([present(_times(*each)) for each in pairs], dim=1)
    if second.raw_bias is not None:
        down_bias = _times(_in_order(second.raw_bias, spec, gated=False), down)
    limits = _times(first.raw_limit, gate), _times(first.raw_limit, up)
    if has_usual_limit:
        limits = _usual_step_limits(first.values, gate, up)
    return Terms(row_bias, first.alpha, _times(first.raw_beta, up), *limits, down_bias)


def _usual_step_limits(
    values: Tensor, gate: Tensor | None, up: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For a drop-in call that gives none. One bound on the raw sums serves gate and up."""
    limit = values.new_full(values.shape[:1], USUAL_STEP_LIMIT, dtype=torch.float32)
    if gate is None or up is None:
        return limit, limit
    return limit, torch.where(gate > 0, limit * (up / gate), limit)


def _in_order(by_row: Tensor, spec: LayerSpec, gated: bool) -> Tensor:
    return by_row[:, layouts.stored_rows(spec.layout, by_row.shape[1], gated, by_row.device)]


def _times(term: Tensor | None, factor: Tensor | None) -> Tensor | None:
    if term is None or factor is None:
        return term
    return term * (factor if term.ndim == 1 else factor[:, None])
