"""Memory for what a call needs only until its last kernel starts."""

import math

import torch
from torch import Tensor

from fi_compat.spec import parts
from fi_compat.tensors import Batch, may_overlap

_CACHE_LINE = 128


class Scratch:
    """Only the last kernel writes the output. Until then it holds whatever fits, in turn."""

    def __init__(self, out: Tensor, batch: Batch) -> None:
        self._bytes = out.view(-1).view(torch.uint8)
        self._used = len(self._bytes) if may_overlap(out, batch.x) else 0

    def new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        start, end = self._used, self._used + dtype.itemsize * math.prod(shape)
        if end > len(self._bytes):
            return self._bytes.new_empty(shape, dtype=dtype)
        self._used = parts(end, _CACHE_LINE) * _CACHE_LINE
        return self._bytes[start:end].view(dtype).view(shape)
