"""Runs an FP8 layer: the router, the Hopper kernel, and the sum."""

import torch
from torch import Tensor

from fi_compat.kernels.common.configs import Hopper
from fi_compat.kernels.common.launching import Queues, broadcast_strides
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.sm90 import kernel, sorting, tensor_maps
from fi_compat.kernels.sm90.launch import COUNTERS, HopperPath
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, parts
from fi_compat.spec.activations import halves


class HopperFp8Path(HopperPath):
    def launch(self, given: Operands, scratch: Scratch, config: Hopper) -> None:
        spec, (tensors, scales, terms, _, out) = self._spec, given
        pairs = len(out) * spec.routing.top_k
        x, x_scale, queues, ids, weights = self._dispatch_fp8(given, scratch, COUNTERS)

        results = scratch.lasting(torch.bfloat16, pairs, spec.hidden)
        if config.sorts_input:
            x, x_scale = self._sorted(x, x_scale, queues, results, scratch)
        h = scratch.new(fp8.DTYPE, pairs, spec.intermediate)
        h_scale = scratch.new(torch.float32, parts(spec.intermediate, BLOCK), pairs)

        maps = (
            tensor_maps.of_gate_up(tensors.first.values, halves(spec.activation)),
            tensor_maps.of_down(tensors.second.values),
            tensor_maps.of_rows(x) if config.sorts_input else None,
            tensor_maps.of_rows(h),
        )
        words = (
            *(x, x_scale),
            *broadcast_strides(x_scale),
            *(*kernel.by_expert(scales), *terms[:5]),
            *(weights, *queues, ids),
            *(h, h_scale, results, pairs),
        )
        self._launch_gemms(given, config, maps, words)
        self._sum(given, results, ids, weights, self._in_l2, is_sorted=True)

    def _sorted(
        self, x: Tensor, x_scale: Tensor, queues: Queues, results: Tensor, scratch: Scratch
    ) -> tuple[Tensor, Tensor]:
        """Each row of input waits in its own row of `results`, which is written only after it."""
        spec, pairs = self._spec, len(results)
        rows = results.view(fp8.DTYPE)[:, : spec.hidden]
        blocks = spec.hidden // BLOCK
        scales = None if self._by_token else scratch.new(torch.float32, blocks, pairs)
        sorting.sort_rows[self._most_tiles(pairs, sorting.ROWS),](
            *(*queues, x, x_scale, *broadcast_strides(x_scale), rows, scales, pairs),
            *(spec.routing.top_k, self._wide, spec.hidden, rows.stride(0), sorting.ROWS),
            **self._later,
        )
        return rows, x_scale if scales is None else scales
