"""Deals with calibrated input scales that no activation fits under.

Calibration gives an expert that it never saw at work a scale of zero, or of next to zero.
"""

import dataclasses
from typing import Any, TypeVar

import torch
from torch import Tensor

from fi_compat.errors import InputError, warn_once
from fi_compat.numerics import codecs
from fi_compat.spec.activations import halves
from fi_compat.weights.base import Weights, format_of, scales_of

_Weights = TypeVar("_Weights", bound=Weights)
_NEGLIGIBLE = 1e-10
"""As the largest activation that fits, or as a matrix's largest weight."""
_FAR_BELOW_THE_OTHERS = 1e-6


def mended(weights: _Weights) -> _Weights:
    """Give such an expert the widest scale of the others. Reads the device, so it is for load."""
    scales = scales_of(weights)
    changes: dict[str, Any] = {
        name: _mended(weights, name, scales[name].detach().float())
        for name in ("input_scale", "down_input_scale")
        if name in scales
    }
    changes = {name: each for name, each in changes.items() if each is not None}
    return dataclasses.replace(weights, **changes) if changes else weights


def _mended(weights: Weights, name: str, given: Tensor) -> Tensor | None:
    scale = given.flatten().expand(len(weights.down))
    least = (_FAR_BELOW_THE_OTHERS * scale.median()).clamp_min(
        _NEGLIGIBLE / format_of(weights).largest
    )
    absurd = (scale >= 0) & (scale < least)
    if not absurd.any():
        return None
    has_model = not absurd.all()
    # All experts share the first GEMM's widest scale, so there the others play no part.
    suspects = [] if has_model and name == "input_scale" else absurd.nonzero()[:, 0].tolist()
    live = [place for place in suspects if not is_dead(weights, place)]
    for place in live:
        about = (
            f"{name} is {scale[place]:.3g} for expert {weights.expert_offset + place}, whose "
            "weights are not zero"
        )
        way_out = "Calibrate it again, or give it the largest scale of the other experts."
        if not scale[place]:
            raise InputError(f"{about}; expected a scale above zero. {way_out}")
        warn_once(
            f"{about}. Under that scale it would lose its output, so it gets the largest of the "
            "other experts' scales."
            if has_model
            else f'{about}, so FlashInfer loses its output. {way_out} backend="triton" needs none.'
        )
    if has_model:
        return scale.where(~absurd, scale.max())
    return None if live else torch.ones_like(given)


def is_dead(weights: Weights, place: int) -> bool:
    """Does one of its matrices, with no bias or beta to make up for it, silence the expert?"""
    format, scales = format_of(weights), scales_of(weights)

    def largest(name: str, count: int) -> Tensor:
        values = getattr(weights, name)[place]
        tiles = scales[f"{name}_scale"][place] if format.global_scale else None
        whole = scales[f"{name}_global_scale" if format.global_scale else f"{name}_scale"].float()
        sizes = codecs.dequantize(format, values, tiles).abs().view(count, -1).amax(1)
        return sizes * (whole if whole.numel() == 1 else whole[place]).flatten()

    first = largest("gate_up", halves(weights.activation))
    if getattr(weights.activation, "beta", 0):
        first = first[:1]
    is_silent = weights.gate_up_bias is None and first.min() < _NEGLIGIBLE
    return bool(is_silent or largest("down", 1) < _NEGLIGIBLE)
