"""Launches the Hopper kernel, or has it compiled ahead, and notes where that fails."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fi_compat import failures
from fi_compat.kernels.common.configs import Hopper
from fi_compat.kernels.common.language import OtherKernelError, rehearsal
from fi_compat.kernels.common.launching import Path
from fi_compat.kernels.sm90 import kernel
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import Batch, ExpertTensors, on_device
from fi_compat.tensors.scale_factors import Terms

COUNTERS = 4
"""Room for an expert's `Counters`, in state.cuh."""


class HopperPath(Path, ABC):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        self.failure: str | None = None
        """Why this layer's kernel could not be compiled, loaded, given its maps or launched."""

    @abstractmethod
    def launch(self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: Hopper) -> None:
        """After an OtherKernelError the batch is as it was, even if `out` is its input."""

    def _launch_gemms(
        self,
        config: Hopper,
        terms: Terms,
        arguments: Callable[[], kernel.Arguments],
        device: torch.device,
    ) -> None:
        variant = kernel.Variant.of(self._spec, config, terms, self._in_l2)
        if (ahead := rehearsal.get()) is not None:
            ahead.other_kernels[variant] = functools.partial(self._load, variant, arguments, device)
        else:
            with self._noting_failure():
                kernel.loaded(variant, device).launch(arguments(), self._overlap)

    def _load(
        self,
        variant: kernel.Variant,
        arguments: Callable[[], kernel.Arguments],
        device: torch.device,
    ) -> None:
        """Try all but the launch, on any thread."""
        with on_device(device), self._noting_failure():
            if device.type == "cuda":
                torch.cuda.mem_get_info()  # This makes the GPU current in a new thread.
            kernel.loaded(variant, device)
            arguments()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The bindings raise all kinds.
            if failures.is_full_gpu(error) or failures.is_full_host(error):
                raise
            self.failure = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            raise OtherKernelError(self.failure) from error
