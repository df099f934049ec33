"""Whether the optional Triton kernels can run, for code that has PyTorch's operations instead."""

import functools

import torch

from fi_compat.backends.tensors import on_device
from fi_compat.spec import gpus


def launches_on(device: torch.device) -> bool:
    return hindrance(device) is None


def hindrance(device: torch.device) -> str | None:
    gpu = gpus.of_device(device)
    if gpu is None or not gpu.triton:
        return gpu.no_triton_because if gpu else "this is a CPU"
    return _failure_of_a_launch(device) if device.type == "cuda" else None


@functools.cache
def _failure_of_a_launch(device: torch.device) -> str | None:
    """Triton also needs a C compiler, Python's headers and a cache that it can write."""
    try:
        from fi_compat.spec.triton_trial import fill

        with on_device(device):
            fill[1,](torch.empty(1, dtype=torch.float32, device=device))
    except Exception as error:  # noqa: BLE001 (compilers raise all kinds)
        return f"a launch raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None
