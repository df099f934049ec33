"""Compiles a layer's kernels at load, side by side, so that no call has to."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

from fi_compat.backends.tensors import on_device
from fi_compat.backends.triton.language import Rehearsal, rehearsal


@contextlib.contextmanager
def instead_of_launching(device: torch.device) -> Iterator[None]:
    """Launch nothing meanwhile. Afterwards compile, and load, all that would have been launched."""
    launches, other_kernels = ahead = Rehearsal([], {})
    token = rehearsal.set(ahead)
    try:
        yield
    finally:
        rehearsal.reset(token)

    def load(compiled: dict[tuple[int, ...], object]) -> None:
        with on_device(device):
            compiled[1, 1, 1]  # Asking for a launcher builds it, with a C compiler.

    with ThreadPoolExecutor() as pool:
        others = pool.map(lambda make: make(), other_kernels.values())
        if hasattr(triton, "AsyncCompileMode"):  # From Triton 3.5.
            with triton.AsyncCompileMode(pool):
                for each in launches:
                    each.compile()
        list(pool.map(load, {each.compile() for each in launches}))
        list(others)
