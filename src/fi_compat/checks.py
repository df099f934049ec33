"""Argument checks whose errors name the argument, what it is and what was expected."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from fi_compat.errors import InputError

FP8 = (torch.float8_e4m3fn,)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
HALVES = (torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)


def tensor(
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int] | None = None,
    meaning: str = "",
    device: torch.device | None = None,
) -> Tensor:
    """Return `value` if it is such a tensor. `meaning` spells out the shape."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, not {type(value).__name__}.")
    if value.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dtypes)
        raise InputError(f"{name} has dtype {value.dtype}; expected {expected}.")
    if shape is not None and value.shape != shape:
        raise wrong_shape(name, value, f"{list(shape)}, that is {meaning}")
    if device is not None and value.device != device:
        raise InputError(
            f"{name} is on {value.device}, but the expert weights are on {device}. "
            f"Move it with .to({str(device)!r})."
        )
    return value


def wrong_shape(name: str, value: Tensor, expected: str) -> InputError:
    return InputError(f"{name} has shape {list(value.shape)}; expected {expected}.")


def integer(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; expected an integer of at least {least}.")
    return int(value)


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} is {value!r}; expected a finite number.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} is {value!r}; expected True or False.")
    return value
