"""Questions about where a tensor lies."""

import contextlib

import torch
from torch import Tensor


def is_plain(x: Tensor) -> bool:
    """Can FlashInfer read it? It takes the bare pointer, whatever the strides."""
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Do the stretches of memory that they span meet?"""
    return first.data_ptr() < _end(second) and second.data_ptr() < _end(first)


def _end(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
