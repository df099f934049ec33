"""Launches the Hopper kernel, with the router before it and the sum after it."""

import functools

import torch
from torch import Tensor

from fi_compat.backends import factors
from fi_compat.backends.tensors import Batch, ExpertTensors
from fi_compat.backends.triton.configs import Hopper
from fi_compat.backends.triton.hopper import kernel, maps, sorting
from fi_compat.backends.triton.language import rehearsal
from fi_compat.backends.triton.launching import Path, Queues, broadcast_strides
from fi_compat.backends.triton.scratch import Scratch
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, parts

_COUNTERS = 4
"""Room for an expert's `Counters`, in state.cuh."""


class HopperPath(Path):
    def launch(self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: Hopper) -> None:
        spec, scratch = self._spec, Scratch(out, batch)
        pairs = len(out) * spec.routing.top_k
        # Before the first launch, since later ones do not wait for work in between.
        bias = factors.terms(tensors, spec).down_bias
        x, x_scale, queues, ids, weights = self._dispatch_fp8(tensors, batch, scratch, _COUNTERS)

        results = out.new_empty((pairs, spec.hidden), dtype=torch.bfloat16)
        if config.sorts_input:
            x, x_scale = self._sorted(x, x_scale, queues, results, scratch)
        h = scratch.new(fp8.DTYPE, pairs, spec.intermediate)
        h_scale = scratch.new(torch.float32, spec.intermediate // BLOCK, pairs)
        sizes, first, second = self._sizes(config), tensors.first, tensors.second
        if (ahead := rehearsal.get()) is not None:
            ahead.other_kernels[sizes] = functools.partial(kernel.load_ahead, sizes, out.device)
        else:
            arguments = kernel.arguments(
                *(maps.of_gate_up(first.values), maps.of_down(second.values)),
                *(maps.of_rows(x) if config.sorts_input else maps.UNUSED, maps.of_rows(h)),
                *(x, x_scale),
                *broadcast_strides(x_scale),
                *(first.scale, second.scale, weights, *queues, ids),
                *(h, h_scale, results, pairs),
            )
            kernel.loaded(sizes, out.device).launch(arguments, self._overlap)
        self._sum(results, ids, weights, bias, out, in_l2=True, is_sorted=True)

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
