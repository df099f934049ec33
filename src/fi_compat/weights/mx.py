"""FP8 or FP4 weights with a power-of-two scale per 32 values of a row."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from fi_compat.numerics import codecs
from fi_compat.spec import Format
from fi_compat.spec.formats import MXFP4, MXFP8
from fi_compat.weights.base import (
    Keywords,
    Weights,
    check_floats,
    check_multiples,
    check_tiled_scales,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Self = TypeVar("_Self", bound="_MxWeights")


@dataclass(frozen=True, eq=False, repr=False)
class _MxWeights(Weights):
    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._inner_scales:
            object.__setattr__(self, name, getattr(self, name).view(torch.uint8))

    @classmethod
    def quantize(
        cls: type[_Self], gate_up: Tensor, down: Tensor, **keywords: "Unpack[Keywords]"
    ) -> _Self:
        """Quantise float weights."""
        check_floats(gate_up, down, keywords)
        check_multiples(down.shape[1], down.shape[2], cls._format)
        return cls(*_quantize(gate_up, cls._format), *_quantize(down, cls._format), **keywords)

    def _check_scale_shapes(self) -> None:
        check_tiled_scales(self)


@dataclass(frozen=True, eq=False, repr=False)
class Mxfp8Weights(_MxWeights):
    """Scales are E8M0, as uint8 or float8_e8m0fnu: [E, 2I, H / 32] and [E, H, I / 32]."""

    _format = MXFP8


@dataclass(frozen=True, eq=False, repr=False)
class Mxfp4Weights(_MxWeights):
    """Values are uint8 [E, 2I, H / 2] and [E, H, I / 2], an even element in the low nibble.

    Scales are as for `Mxfp8Weights`. This is the format of gpt-oss and DeepSeek-V4.
    """

    _format = MXFP4


def _quantize(weights: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    (experts, rows, columns), tile = weights.shape, format.weight_scale
    stored = columns // format.values_per_byte
    values = weights.new_empty((experts, rows, stored), dtype=codecs.value_type(format))
    scales = weights.new_empty((experts, *tile.grid(rows, columns)), dtype=torch.uint8)
    for expert, matrix in enumerate(weights.detach()):
        values[expert], scales[expert] = codecs.quantize(format, tile, matrix)
    return values, scales
