"""Made-up addresses, each of which names one of a call's tensors and an offset in it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_SPAN = 2**52
"""The addresses of one tensor. It is beyond any real address, size or stride."""
_MOST_TENSORS = 255


def stand_in(
    place: int, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """A tensor without memory, `offset` bytes after the start of the call's tensor at `place`."""
    address = (1 + place) * _SPAN + offset
    made = _all_addresses(dtype).as_strided(shape, strides, address // dtype.itemsize)
    assert made.data_ptr() == address or not made.numel()
    return made


@functools.cache
def _all_addresses(dtype: torch.dtype) -> Tensor:
    return torch.empty((1 + _MOST_TENSORS) * _SPAN // dtype.itemsize, dtype=dtype, device="meta")


def number(argument: Any) -> Any:
    """What a kernel gets for this argument: for a tensor, its address."""
    if not isinstance(argument, Tensor):
        return argument
    address = argument.data_ptr()
    assert not argument.is_meta or address >= _SPAN, "computed from stand-ins, so it has no values"
    return address


class Relocatable:
    """A kernel's arguments, among which are made-up addresses."""

    def __init__(self, arguments: Iterable[object]) -> None:
        self._values = [number(each) for each in arguments]
        self._addresses = [
            (index, *divmod(each - _SPAN, _SPAN))
            for index, each in enumerate(self._values)
            if isinstance(each, int) and each >= _SPAN
        ]

    def at(self, starts: Sequence[int]) -> list[Any]:
        """The arguments for a call whose tensors start at these addresses."""
        values = self._values.copy()
        for index, place, offset in self._addresses:
            values[index] = starts[place] + offset
        return values
