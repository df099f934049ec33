"""Lists the Hopper kernel's launch, and gives all its failures one name."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from fi_compat import failures
from fi_compat.kernels.common.configs import Hopper
from fi_compat.kernels.common.language import OtherKernelError, OtherLaunch, Replay, rehearsal
from fi_compat.kernels.common.launching import Path
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.sm90 import kernel
from fi_compat.kernels.sm90.tensor_maps import Map
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import on_device

COUNTERS = 3
"""An expert's `Counters`, in state.cuh."""


class HopperPath(Path, ABC):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        self.failure: str | None = None
        """Why this layer's kernel could not be compiled, loaded, given its maps or launched."""

    @abstractmethod
    def launch(self, given: Operands, scratch: Scratch, config: Hopper) -> None: ...

    def _launch_gemms(
        self,
        given: Operands,
        config: Hopper,
        maps: Sequence[Map | None],
        words: Sequence[kernel.Word],
    ) -> None:
        # Unlike Triton's, this kernel would read any other type as fp32 too.
        for each in (*given.scales, *given.terms[:5]):
            if each is not None and each.dtype != torch.float32:
                wrong = TypeError(f"A scale or a term is {each.dtype}, and it reads fp32.")
                raise self._noted(wrong)
        variant = kernel.Variant.of(self._spec, config, given.terms, self._in_l2)
        arguments = kernel.Arguments(maps, words)
        load = functools.partial(self._load, variant, arguments)
        replayable = functools.partial(_replay, variant, arguments, self._overlap)
        rehearsal.get().append(OtherLaunch(variant, load, replayable))

    def _load(
        self, variant: kernel.Variant, arguments: kernel.Arguments, device: torch.device
    ) -> None:
        """Try all but the launch, on any thread."""
        try:
            with on_device(device):
                if device.type == "cuda":
                    torch.cuda.mem_get_info()  # This makes the GPU current in a new thread.
                kernel.loaded(variant, device)
                arguments.packed(())
        except Exception as error:  # The bindings raise all kinds.
            raise self._noted(error) from error

    def _noted(self, error: Exception) -> OtherKernelError:
        failure = _failure(error)
        self.failure = str(failure)
        return failure


def _replay(
    variant: kernel.Variant, arguments: kernel.Arguments, overlap: bool, device: torch.device
) -> Replay:
    """Several layers share it, so its failure is noted by the runner that meets it."""

    def launch(starts: Sequence[int], stream: int) -> None:
        try:
            kernel.loaded(variant, device).launch(arguments.packed(starts), overlap, stream)
        except Exception as error:
            raise _failure(error) from error

    return launch


def _failure(error: Exception) -> OtherKernelError:
    """A lack of memory is raised as it is, since it says nothing about the kernel."""
    if failures.is_full_gpu(error) or failures.is_full_host(error):
        raise error
    return OtherKernelError(failures.in_words(error))
