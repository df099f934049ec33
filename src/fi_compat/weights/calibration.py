"""Deals with calibrated input scales that no activation fits under.

Calibration gives an expert that it never saw at work a scale of zero, or of next to zero.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fi_compat.errors import InputError, warn_once
from fi_compat.numerics import activations, codecs
from fi_compat.spec import Format
from fi_compat.spec.activations import halves, terms_of
from fi_compat.weights.base import Weights, format_of, scales_of

_Weights = TypeVar("_Weights", bound=Weights)
_NEGLIGIBLE = 1e-10
"""As the largest activation that fits, or as a matrix's largest weight."""
_FAR_BELOW_THE_OTHERS = 1e-6
_HEADROOM = 16
"""Over a typical expert's range. It costs no precision: e4m3's normal values span 28,672 to 1."""


def mended(weights: _Weights) -> _Weights:
    """Give such an expert a scale from the others'. Reads the device, so it is for load.

    Where no other has one to give, its scale stays, and `holds_nothing` tells.
    """
    for name in ("input_scale", "down_input_scale"):
        given = scales_of(weights).get(name)
        if given is not None and (scale := _mended(weights, name, given)) is not None:
            change: dict[str, Any] = {name: scale}
            weights = dataclasses.replace(weights, **change)
    return weights


def holds_nothing(scale: Tensor, format: Format) -> Tensor:
    """Flag the scales under which every activation would saturate."""
    return scale < _NEGLIGIBLE / format.largest


def has_absurd(scales: Mapping[str, Tensor], format: Format) -> bool:
    """If so, `mended` needs to see all experts of a layer with these scales, not only some."""
    given = scales.get("down_input_scale")
    return given is not None and bool(_absurd(given.float(), format).any())


def _absurd(scale: Tensor, format: Format) -> Tensor:
    is_far_below = scale < _FAR_BELOW_THE_OTHERS * scale.median()
    return (scale >= 0) & (holds_nothing(scale, format) | is_far_below)


def _mended(weights: Weights, name: str, given: Tensor) -> Tensor | None:
    scale = given.detach().float().flatten().expand(len(weights.down))
    absurd = _absurd(scale, format_of(weights))
    if not absurd.any():
        return None
    result = torch.ones_like(scale) if absurd.all() else scale.where(~absurd, scale.max())
    if name == "input_scale" and not absurd.all():
        return result  # All experts share the first GEMM's widest scale.
    live = [place for place in absurd.nonzero()[:, 0].tolist() if not is_dead(weights, place)]
    if not live:
        return result

    def about(place: int) -> str:
        expert = weights.expert_offset + place
        return f"{name} is {scale[place]:.3g} for expert {expert}, whose weights are not zero"

    for place in live:
        if not scale[place]:
            raise InputError(
                f"{about(place)}; expected a scale above zero. Calibrate it again, or leave out "
                "input_scale and down_input_scale, so that activations are scaled dynamically."
            )
    peers = [place for place in (~absurd).nonzero()[:, 0].tolist() if not is_dead(weights, place)]
    if not peers:
        result[live] = scale[live]
        return result
    typical = (scale[peers] / _reaches(weights, peers)).median()
    result[live] = (_HEADROOM * typical * _reaches(weights, live)).float()
    for place in live:
        warn_once(
            f"{about(place)}. No activation fits under that, so it gets {result[place]:.3g}, from "
            "the other experts' scales and the size of its weights beside theirs."
        )
    return result


def _reaches(weights: Weights, places: list[int]) -> Tensor:
    """How large each expert's intermediate values get, up to a factor that all experts share."""
    largest_input = scales_of(weights)["input_scale"].float().max() * format_of(weights).largest
    activation, reaches = weights.activation, []
    for place in places:
        first = largest_input * _matrices(weights, "gate_up", place).norm(dim=-1).flatten()
        if weights.gate_up_bias is not None:
            first = first + weights.gate_up_bias[place].abs()
        inner = activations.apply(type(activation), first, **terms_of(activation))
        reaches.append(inner.abs().max())
    return torch.stack(reaches).detach().double().clamp_min(torch.finfo(torch.float32).tiny)


def is_dead(weights: Weights, place: int) -> bool:
    """Does one of its matrices, with no bias or beta to make up for it, silence the expert?"""
    first, down = (_matrices(weights, n, place).abs().amax((1, 2)) for n in ("gate_up", "down"))
    if getattr(weights.activation, "beta", 0):
        first = first[:1]
    is_silent = weights.gate_up_bias is None and first.min() < _NEGLIGIBLE
    return bool(is_silent or down < _NEGLIGIBLE)


def _matrices(weights: Weights, name: str, place: int) -> Tensor:
    """An expert's gate and up, or its down, as fp32 [matrices, rows, columns]."""
    format, scales = format_of(weights), scales_of(weights)
    tiles = scales[f"{name}_scale"][place] if format.global_scale else None
    whole = scales[f"{name}_global_scale" if format.global_scale else f"{name}_scale"].float()
    values = codecs.dequantize(format, getattr(weights, name)[place], tiles)
    count = halves(weights.activation) if name == "gate_up" else 1
    factors = whole if whole.numel() == 1 else whole[place]
    return torch.unflatten(values, 0, (count, -1)) * factors.reshape(-1, 1, 1)
