"""Whether the optional Triton kernels can run, for code that has PyTorch's operations instead."""

import functools

import torch

from fi_compat import failures
from fi_compat.kernels.common import out_of_memory
from fi_compat.spec import gpus
from fi_compat.tensors import on_device


def launches_on(device: torch.device) -> bool:
    return hindrance(device) is None


def hindrance(device: torch.device) -> str | None:
    """A lack of memory is raised, since it says nothing about Triton."""
    gpu = gpus.of_device(device)
    if gpu is None or not gpu.triton:
        return gpu.no_triton_because if gpu else "this is a CPU"
    try:
        if device.type == "cuda":
            with out_of_memory.as_out_of_memory_error():
                _try_a_launch(device)
    except Exception as error:  # Compilers raise all kinds.
        if failures.is_full_gpu(error) or failures.is_full_host(error):
            raise
        return f"a launch raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


@functools.cache
def _try_a_launch(device: torch.device) -> None:
    """Triton also needs a C compiler, Python's headers and a cache that it can write.

    Only success is remembered. A failure may pass, as when a disk is full.
    """
    from fi_compat.kernels.common.language import Kernel
    from fi_compat.spec.triton_trial import fill

    with on_device(device):
        Kernel(fill).launch((1,), torch.empty(1, dtype=torch.float32, device=device))
