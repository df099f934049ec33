"""Launches the Hopper kernel, with the router before it and the sum after it."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fi_compat import failures
from fi_compat.kernels.common.configs import Hopper
from fi_compat.kernels.common.language import OtherKernelError, rehearsal
from fi_compat.kernels.common.launching import Path, Queues, broadcast_strides
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.sm90 import kernel, sorting, tensor_maps
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import Batch, ExpertTensors, on_device, scale_factors

_COUNTERS = 4
"""Room for an expert's `Counters`, in state.cuh."""


class HopperPath(Path):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        self.failure: str | None = None
        """Why this layer's kernel could not be compiled, loaded, given its maps or launched."""

    def launch(self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: Hopper) -> None:
        """After an OtherKernelError the batch is as it was, even if `out` is its input."""
        spec, scratch = self._spec, Scratch(out, batch)
        pairs = len(out) * spec.routing.top_k
        # Before the first launch, since later ones do not wait for work in between.
        bias = scale_factors.terms(tensors, spec).down_bias
        x, x_scale, queues, ids, weights = self._dispatch_fp8(tensors, batch, scratch, _COUNTERS)

        results = out.new_empty((pairs, spec.hidden), dtype=torch.bfloat16)
        if config.sorts_input:
            x, x_scale = self._sorted(x, x_scale, queues, results, scratch)
        h = scratch.new(fp8.DTYPE, pairs, spec.intermediate)
        h_scale = scratch.new(torch.float32, spec.intermediate // BLOCK, pairs)
        sizes, first, second = self._sizes(config), tensors.first, tensors.second

        def arguments() -> kernel.Arguments:
            return kernel.arguments(
                *(tensor_maps.of_gate_up(first.values), tensor_maps.of_down(second.values)),
                *(
                    tensor_maps.of_rows(x) if config.sorts_input else tensor_maps.UNUSED,
                    tensor_maps.of_rows(h),
                ),
                *(x, x_scale),
                *broadcast_strides(x_scale),
                *(first.scale, second.scale, weights, *queues, ids),
                *(h, h_scale, results, pairs),
            )

        if (ahead := rehearsal.get()) is not None:
            ahead.other_kernels[sizes] = functools.partial(self._load, sizes, arguments, out.device)
        else:
            with self._noting_failure():
                kernel.loaded(sizes, out.device).launch(arguments(), self._overlap)
        self._sum(results, ids, weights, bias, out, in_l2=True, is_sorted=True)

    def _load(
        self, sizes: kernel.Sizes, arguments: Callable[[], kernel.Arguments], device: torch.device
    ) -> None:
        """Try all but the launch, on any thread."""
        with on_device(device), self._noting_failure():
            if device.type == "cuda":
                torch.cuda.mem_get_info()  # This makes the GPU current in a new thread.
            kernel.loaded(sizes, device)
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

    def _sizes(self, config: Hopper) -> kernel.Sizes:
        spec, routing = self._spec, self._spec.routing
        shape = spec.local_experts, routing.top_k, spec.hidden, spec.intermediate
        flags = spec.layout.up_first, routing.weight_on_input, config.sorts_input
        return kernel.Sizes(*shape, *flags)

    def _sorted(
        self, x: Tensor, x_scale: Tensor, queues: Queues, results: Tensor, scratch: Scratch
    ) -> tuple[Tensor, Tensor]:
        """Each row of input waits in its own row of `results`, which is written only after it."""
        spec, pairs = self._spec, len(results)
        rows = results.view(fp8.DTYPE)[:, : spec.hidden]
        scales = scratch.new(torch.float32, parts(spec.hidden, BLOCK), pairs)
        sorting.sort_rows[self._most_tiles(pairs, sorting.ROWS),](
            *(*queues, x, x_scale, *broadcast_strides(x_scale), rows, scales, pairs),
            *(spec.routing.top_k, self._wide, spec.hidden, rows.stride(0), sorting.ROWS),
            **self._later,
        )
        return rows, scales
