"""MXFP8, MXFP4 and NVFP4 in PyTorch, along the last axis. Nothing here reads the device.

All scales multiply. A group that holds NaN or Inf decodes as NaN, and leaves the others alone.
"""

import torch
from torch import Tensor

from fi_compat.numerics import fp8
from fi_compat.spec.formats import MX_GROUP, NVFP4_GROUP

E8M0_ONE = 127
E8M0_NAN = 255
FP4_LARGEST = 6.0
_MANTISSA_BITS = 23


def quantize_mxfp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return e4m3 [..., K] and E8M0 bytes [..., K / 32]."""
    scaled, scales = _under_powers_of_two(values, fp8.LARGEST)
    return fp8.cast(scaled), scales


def quantize_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return packed bytes [..., K / 2] and E8M0 bytes [..., K / 32]."""
    scaled, scales = _under_powers_of_two(values, FP4_LARGEST)
    return encode_e2m1(scaled), scales


def _under_powers_of_two(values: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    """Scales round up, so that nothing saturates."""
    groups = _grouped(values.float(), MX_GROUP)
    least = groups.abs().amax(-1) / largest
    # Any mantissa bit carries into the exponent.
    exponents = (least.view(torch.int32) + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS
    scales = torch.where(least.isfinite(), exponents, E8M0_NAN).to(torch.uint8)
    return (groups / decode_e8m0(scales)[..., None]).flatten(-2), scales


def dequantize_mx(values: Tensor, scales: Tensor) -> Tensor:
    """Bytes hold FP4 values."""
    floats = decode_e2m1(values) if values.dtype == torch.uint8 else values.float()
    return (_grouped(floats, MX_GROUP) * decode_e8m0(scales)[..., None]).flatten(-2)


def decode_e8m0(scales: Tensor) -> Tensor:
    """Return 2 ** (byte - 127) in fp32, and NaN for byte 255."""
    return scales.view(torch.float8_e8m0fnu).float()


def nvfp4_global_scale(largest: Tensor) -> Tensor:
    """The global scale under which the magnitude `largest` just fits."""
    return largest.float().clamp_min(fp8.SMALLEST_MAGNITUDE) / (FP4_LARGEST * fp8.LARGEST)


def quantize_nvfp4(values: Tensor, global_scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return packed bytes [..., K / 2] and e4m3 scales [..., K / 16].

    `global_scale` broadcasts to [..., 1]. Values beyond its range saturate.
    """
    groups = _grouped(values.float(), NVFP4_GROUP)
    largest = groups.abs().amax(-1)
    wanted = torch.where(largest.isfinite(), largest / FP4_LARGEST / global_scale, torch.nan)
    scales = fp8.cast(wanted)
    steps = (scales.float() * global_scale)[..., None]
    return encode_e2m1(torch.where(steps > 0, groups / steps, 0).flatten(-2)), scales


def dequantize_nvfp4(packed: Tensor, scales: Tensor, global_scale: Tensor | float) -> Tensor:
    """Return fp32 [..., K]. `global_scale` broadcasts to [..., 1]."""
    steps = scales.float() * global_scale
    return (_grouped(decode_e2m1(packed), NVFP4_GROUP) * steps[..., None]).flatten(-2)


def encode_e2m1(values: Tensor) -> Tensor:
    """Round to the nearest FP4 value, ties to even. An even element takes the low nibble."""
    size = values.abs().clamp_max(FP4_LARGEST)
    # The codes stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    coarse = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    codes = torch.where(size < 2, (size * 2).round(), coarse).to(torch.uint8)
    codes |= (values < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode_e2m1(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)
    # As the sign and the low exponent bits of an e5m2, a code reads as its value / 2 ** 14.
    bits = (codes & 8) << 4 | (codes & 7) << 1
    return bits.view(torch.float8_e5m2).float() * 2.0**14


def _grouped(values: Tensor, width: int) -> Tensor:
    return values.reshape(*values.shape[:-1], values.shape[-1] // width, width)
