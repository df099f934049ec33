"""Gives a full GPU one name, PyTorch's, by which callers know that trying again may help."""

import contextlib
from collections.abc import Iterator

import torch

from fi_compat import failures


def error() -> torch.cuda.OutOfMemoryError:
    return torch.cuda.OutOfMemoryError(
        "CUDA is out of memory for loading or launching a kernel. That memory lies outside "
        "PyTorch's cache: free some, call torch.cuda.empty_cache(), and try again."
    )


@contextlib.contextmanager
def as_out_of_memory_error() -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as failure:
        if failures.is_full_gpu(failure):
            raise error() from failure
        raise
