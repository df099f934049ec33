"""Stands in for Triton's GPU driver, so that a launch only compiles its kernel."""

import contextlib
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from fi_compat.backends import precompile
from fi_compat.kernels.common import compiling, replaying
from fi_compat.kernels.sm90 import driver as cuda
from fi_compat.kernels.sm90 import kernel


class _Driver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def with_driver_for(architecture):
    active = dict(vars(driver))
    driver.set_active(_Driver(architecture))
    try:
        yield
    finally:
        vars(driver).update(active)


@contextlib.contextmanager
def compiling_for(architecture):
    """Yield a list that collects each kernel compiled meanwhile."""
    compiled, run = [], JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        compiled.append(run(self, *arguments, warmup=True, **options))
        return mock.MagicMock()  # For any grid, it gives a launch that does nothing.

    JITFunction.run = compile_only
    replaying.shared_by.cache_clear()
    try:
        with (  # The Hopper kernel is only asked for. test_hopper_without_gpu.py compiles it.
            with_driver_for(architecture),
            mock.patch.object(cuda, "hindrance", return_value=None),
            mock.patch.object(cuda, "tensor_map", return_value=bytes(128)),
            mock.patch.object(kernel, "loaded"),
        ):
            yield compiled
    finally:
        JITFunction.run = run
        replaying.shared_by.cache_clear()


def compile_all(*layer):
    """In place of `precompile.compile_all`, which does nothing on a CPU."""
    compiling.instead_of_launching(lambda: precompile.rehearse(*layer), torch.device("cpu"))
