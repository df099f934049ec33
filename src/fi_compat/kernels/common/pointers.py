"""A batch's tensors as an address and a number for the type.

Triton compiles a kernel again for each type and alignment of a tensor. What callers may vary is
therefore passed without either, and the kernel branches on the number.
"""

import torch
import triton.language as tl
from torch import Tensor

from fi_compat.kernels.common.language import Value, constexpr, device_function
from fi_compat.numerics import fp8

_FLOATS = torch.bfloat16, torch.float16, fp8.DTYPE, torch.uint8, torch.float32
_NUMBERS = {each: n for n, each in enumerate((*_FLOATS, torch.int16, torch.int32, torch.int64))}
_BF16, FP16, FP8, _FP4, _FP32, _INT16, _INT32, _INT64 = map(tl.constexpr, _NUMBERS.values())


def address_and_type(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), _NUMBERS[tensor.dtype]


@device_function
def typed(address: Value, TYPE: constexpr, ALIGNMENT: constexpr = 1) -> Value:
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), ALIGNMENT)


@device_function
def load_floats(address: Value, number: Value, at: Value, mask: Value, other: constexpr) -> Value:
    if number == _FP32:
        values = tl.load(typed(address, tl.float32) + at, mask, other)
    else:
        values = load_halves(address, number, at, mask, other, 1)
    return values


@device_function
def load_halves(
    address: Value, number: Value, at: Value, mask: Value, other: constexpr, ALIGNMENT: constexpr
) -> Value:
    if number == FP16:
        values = tl.load(typed(address, tl.float16, ALIGNMENT) + at, mask, other).to(tl.float32)
    else:
        values = tl.load(typed(address, tl.bfloat16, ALIGNMENT) + at, mask, other).to(tl.float32)
    return values


@device_function
def load_integers(address: Value, number: Value, at: Value, mask: Value, other: constexpr) -> Value:
    if number == _INT32:
        values = tl.load(typed(address, tl.int32) + at, mask, other).to(tl.int64)
    elif number == _INT16:  # As FlashInfer packs them beside their weights.
        values = tl.load(typed(address, tl.int16) + at, mask, other).to(tl.int64)
    else:
        values = tl.load(typed(address, tl.int64) + at, mask, other)
    return values


@device_function
def store_halves(address: Value, number: Value, at: Value, values: Value, mask: Value) -> None:
    """The address is a multiple of 16."""
    if number == FP16:
        bits = values.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        bits = values.to(tl.bfloat16).to(tl.int16, bitcast=True)
    tl.store(typed(address, tl.int16, 16) + at, bits, mask)
