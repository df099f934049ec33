"""Argument checks whose errors name the argument, what it is and what was expected."""

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from fi_compat.errors import InputError, fits_fp32, shown

FP8 = (torch.float8_e4m3fn,)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
HALVES = (torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)
LARGEST_INTEGER = torch.iinfo(torch.int32).max
_STRIDED = torch.strided


def tensor(
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int] | None = None,
    meaning: str = "",
    device: torch.device | None = None,
) -> Tensor:
    """Return `value` if it is such a tensor. `meaning` spells out the shape."""
    if not isinstance(value, Tensor) or value.layout != _STRIDED or value.is_nested:
        raise not_dense(name, value)
    if value.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dtypes)
        raise InputError(f"{name} has dtype {value.dtype}; expected {expected}.")
    if shape is not None and value.shape != shape:
        raise wrong_shape(name, value, f"{list(shape)}, that is {meaning}")
    if device is not None and value.device != device:
        loaded(f"{name} is", value, f"Expected a tensor on {device}.")
        raise InputError(
            f"{name} is on {value.device}, but the expert weights are on {device}. "
            f"Move it with .to({str(device)!r})."
        )
    return value


def wrong_shape(name: str, value: Tensor, expected: str) -> InputError:
    return InputError(f"{name} has shape {list(value.shape)}; expected {expected}.")


def dense(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != _STRIDED or value.is_nested:
        raise not_dense(name, value)
    return value


def not_dense(name: str, value: object) -> InputError:
    if not isinstance(value, Tensor):
        return InputError(f"{name} must be a torch.Tensor, not {type(value).__name__}.")
    if value.is_nested:
        return InputError(
            f"{name} is a nested tensor; expected a dense one. Join its parts with "
            f"torch.cat({name}.unbind())."
        )
    return InputError(f"{name} has layout {value.layout}; expected a dense one. Call .to_dense().")


def loaded(subject: str, value: Tensor, way_out: str = "Load them first.") -> None:
    if value.is_meta:
        raise InputError(f"{subject} on the meta device, without values. {way_out}")


def writable(name: str, value: Tensor) -> None:
    """Each step along an axis must clear all that the axes with shorter steps span."""
    if value.is_contiguous():
        return
    axes = [(size, value.stride(axis)) for axis, size in enumerate(value.shape) if size > 1]
    for axis, (_, step) in enumerate(axes):
        others = axes[:axis] + axes[axis + 1 :]
        if step <= sum([(size - 1) * other for size, other in others if other <= step]):
            raise InputError(
                f"{name} is an expanded tensor, or one whose rows overlap: its shape is "
                f"{list(value.shape)} and its strides are {list(value.stride())}. Expected memory "
                "for each of its values, as torch.empty gives."
            )


def integer(name: str, value: object, least: int) -> int:
    """Ids, sizes and counts reach the kernels as int32."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {shown(value)}; expected an integer of at least {least}.")
    if int(value) > LARGEST_INTEGER:
        raise InputError(f"{name} is {shown(value)}; expected at most {LARGEST_INTEGER}.")
    return int(value)


def finite(name: str, value: object) -> float:
    if not (isinstance(value, numbers.Real) and fits_fp32(value)):
        raise InputError(f"{name} is {shown(value)}; expected a finite number that fp32 can hold.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} is {shown(value)}; expected True or False.")
    return value
