"""Memory for what a call needs only while it runs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fi_compat.spec import round_up

CACHE_LINE = 128
Allocate = Callable[[int], Tensor]
"""Gives so many bytes, which start at a line of the cache."""


class Scratch:
    """The `host` is a tensor that only a later kernel writes. Until then it holds what fits."""

    def __init__(self, allocate: Allocate, host: Tensor | None) -> None:
        self._allocate = allocate
        self._free = allocate(0) if host is None else host.view(-1).view(torch.uint8)

    def new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """For what is last read before the host is written."""
        size = dtype.itemsize * math.prod(shape)
        if size > len(self._free):
            return self.lasting(dtype, *shape)
        taken, self._free = self._free[:size], self._free[round_up(size, CACHE_LINE) :]
        return taken.view(dtype).view(shape)

    def lasting(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """For what is needed until the call ends."""
        return self._allocate(dtype.itemsize * math.prod(shape)).view(dtype).view(shape)

    def at_end_of(self, host: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
        spare = max(host.nbytes - dtype.itemsize * math.prod(shape), 0)
        end = host.view(-1).view(torch.uint8)[spare // CACHE_LINE * CACHE_LINE :]
        return self.within(end).new(dtype, *shape)

    def within(self, host: Tensor) -> "Scratch":
        return Scratch(self._allocate, host)
