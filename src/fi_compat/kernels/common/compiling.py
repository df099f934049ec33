"""Compiles a layer's kernels at load, side by side, so that no call has to."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

import torch
import triton

from fi_compat.kernels.common import out_of_memory
from fi_compat.kernels.common.language import Launch, OtherKernelError, OtherLaunch, rehearsing
from fi_compat.tensors import on_device

_one_layer_at_a_time = threading.Lock()
"""From 3.7, Triton would hand one layer the kernels that another has not finished."""


def instead_of_launching(rehearse: Callable[[], None], device: torch.device) -> None:
    """Compile, and load, all that `rehearse` would launch."""
    try:
        _compile_and_load(rehearse, device)
    except OtherKernelError:
        _compile_and_load(rehearse, device)


def _compile_and_load(rehearse: Callable[[], None], device: torch.device) -> None:
    with rehearsing() as listed:
        rehearse()
    launches = [each for each in listed if isinstance(each, Launch)]
    other_kernels = {each.variant: each for each in listed if isinstance(each, OtherLaunch)}

    def load(compiled: dict[tuple[int, ...], object]) -> None:
        with on_device(device):
            compiled[1, 1, 1]  # Asking for a launcher builds it, with a C compiler.

    with _one_layer_at_a_time, out_of_memory.as_out_of_memory_error(), ThreadPoolExecutor() as pool:
        others = pool.map(lambda each: each.load(device), other_kernels.values())
        if hasattr(triton, "AsyncCompileMode"):  # From Triton 3.5.
            # After a failure, Triton up to 3.7 leaves that mode on in the context that it ran in.
            contextvars.Context().run(_compile_side_by_side, launches, pool)
        list(pool.map(load, {each.compile() for each in launches}))
        list(others)


def _compile_side_by_side(launches: list[Launch], pool: Executor) -> None:
    try:
        with triton.AsyncCompileMode(pool):
            for each in launches:
                each.compile()
    finally:
        _forget_unfinished(launches)


def _forget_unfinished(launches: list[Launch]) -> None:
    """After a failure, Triton from 3.7 keeps their placeholders, and never compiles them again."""
    for function in {each.function for each in launches}:
        for kernels, *_ in list(function.device_caches.values()):
            for key, kernel in list(kernels.items()):
                if isinstance(kernel, triton.FutureKernel):
                    del kernels[key]
