"""Turns a matrix into a format's values and scales, and back. The type of scale selects how."""

import torch
from torch import Tensor

from fi_compat.numerics import fp8, microscaling
from fi_compat.spec.formats import Format, Tile

_SCALE_TYPES = {"float32": torch.float32, "e8m0": torch.uint8, "e4m3": fp8.DTYPE}


def value_type(format: Format) -> torch.dtype:
    return fp8.DTYPE if format.values_per_byte == 1 else torch.uint8


def scale_type(format: Format) -> torch.dtype:
    return _SCALE_TYPES[format.scale_type]


def accepted_scale_types(format: Format) -> tuple[torch.dtype, ...]:
    """E8M0 has a dtype of its own, but few operations take it, so it is held as bytes."""
    held = scale_type(format)
    return (held, torch.float8_e8m0fnu) if held == torch.uint8 else (held,)


def quantize(
    format: Format, tile: Tile, matrix: Tensor, global_scale: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    """`tile` is the format's for weights or for input. Only some formats use `global_scale`."""
    match format.scale_type:
        case "float32":
            return fp8.quantize(matrix, *tile.size(*matrix.shape))
        case "e8m0" if format.values_per_byte > 1:
            return microscaling.quantize_mxfp4(matrix)
        case "e8m0":
            return microscaling.quantize_mxfp8(matrix)
        case "e4m3":
            return microscaling.quantize_nvfp4(matrix, global_scale)


def dequantize(format: Format, values: Tensor, scales: Tensor | None) -> Tensor:
    """Return fp32, before any global scale. The tile follows from the two shapes."""
    if scales is None:
        return values.float()
    match format.scale_type:
        case "float32":
            return fp8.dequantize(values, scales)
        case "e8m0":
            return microscaling.dequantize_mx(values, scales)
        case "e4m3":
            return microscaling.dequantize_nvfp4(values, scales.view(fp8.DTYPE), 1.0)


def rounded(format: Format, values: Tensor, step: Tensor | float) -> Tensor:
    """Round activations as a kernel does that has the calibrated scale `step`."""
    if format.global_scale:
        return microscaling.dequantize_nvfp4(*microscaling.quantize_nvfp4(values, step), step)
    return fp8.cast(values / step).float() * step
