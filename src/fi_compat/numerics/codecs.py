"""Turns a matrix into a format's values and scales, and back. Their two types select how."""

import torch
from torch import Tensor

from fi_compat.errors import UnsupportedError
from fi_compat.numerics import fp8, microscaling
from fi_compat.spec.formats import Format, Tile

_VALUE_TYPES = {"e4m3": fp8.DTYPE, "e2m1": torch.uint8}
_SCALE_TYPES = {"float32": torch.float32, "e8m0": torch.uint8, "e4m3": fp8.DTYPE}


def value_type(format: Format) -> torch.dtype:
    if format.element not in _VALUE_TYPES:
        raise _no_codec(format)
    return _VALUE_TYPES[format.element]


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
    match format.element, format.scale_type:
        case "e4m3", "float32":
            return fp8.quantize(matrix, *tile.size(*matrix.shape))
        case "e4m3", "e8m0":
            return microscaling.quantize_mxfp8(matrix)
        case "e2m1", "e8m0":
            return microscaling.quantize_mxfp4(matrix)
        case "e2m1", "e4m3":
            return microscaling.quantize_nvfp4(matrix, global_scale)
    raise _no_codec(format)


def dequantize(format: Format, values: Tensor, scales: Tensor | None) -> Tensor:
    """Return fp32, before any global scale. The tile follows from the two shapes."""
    match format.element, format.scale_type, scales:
        case "e4m3" | "e2m1", _, None:
            return values.float()
        case "e4m3", "float32", Tensor() as tiles:
            return fp8.dequantize(values, tiles)
        case "e4m3" | "e2m1", "e8m0", Tensor() as tiles:
            return microscaling.dequantize_mx(values, tiles)
        case "e2m1", "e4m3", Tensor() as tiles:
            return microscaling.dequantize_nvfp4(values, tiles.view(fp8.DTYPE), 1.0)
    raise _no_codec(format)


def rounded(format: Format, values: Tensor, step: Tensor | float) -> Tensor:
    """Round activations as a kernel does that has the calibrated scale `step`."""
    match format.element, format.scale_type:
        case "e4m3", "float32":
            return fp8.cast(values / step).float() * step
        case "e2m1", "e4m3":
            return microscaling.dequantize_nvfp4(*microscaling.quantize_nvfp4(values, step), step)
    raise _no_codec(format)


def _no_codec(format: Format) -> UnsupportedError:
    return UnsupportedError(f"No codec has {format.element} values and {format.scale_type} scales.")
