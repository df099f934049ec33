"""Runs an FP8 layer: the router, the Hopper kernel, and the sum."""

import torch
from torch import Tensor

from fi_compat.kernels.common.configs import QUANTIZE_BLOCKS, Hopper
from fi_compat.kernels.common.language import power_of_two
from fi_compat.kernels.common.launching import Dispatched, broadcast_strides, input_arguments
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.sm90 import kernel, sorting, tensor_maps
from fi_compat.kernels.sm90.launch import COUNTERS, HopperPath
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, parts
from fi_compat.spec.activations import halves
from fi_compat.tensors import present

_FLOOD = 150 * 2**20
"""Past so many bytes of results, asking L2 to evict the second GEMM's weights first costs up to 2%.
Below, it gains as much."""


class HopperFp8Path(HopperPath):
    def launch(self, given: Operands, scratch: Scratch, config: Hopper) -> None:
        spec, (tensors, scales, terms, _, out) = self._spec, given
        pairs = len(out) * spec.routing.top_k
        results = scratch.lasting(torch.bfloat16, pairs, spec.hidden)
        x, x_scale, queues, ids, weights = (
            self._dispatch_sorted(given, scratch, results)
            if config.sorts_input
            else self._dispatch_fp8(given, scratch, COUNTERS)
        )
        h = scratch.new(fp8.DTYPE, pairs, spec.intermediate)
        h_scale = scratch.new(torch.float32, parts(spec.intermediate, BLOCK), pairs)

        local_results = results.nbytes * spec.local_experts // spec.num_experts
        maps = (
            tensor_maps.of_gate_up(tensors.first.values, halves(spec.activation)),
            tensor_maps.of_down(tensors.second.values, local_results),
            tensor_maps.of_rows(x) if config.sorts_input else None,
            tensor_maps.of_rows(h),
        )
        words = (
            *(x, x_scale),
            *broadcast_strides(x_scale),
            *(*kernel.by_expert(scales), *terms[:5]),
            *(weights, *queues, ids),
            *(h, h_scale, results, pairs, local_results > _FLOOD),
        )
        self._launch_gemms(given, config, maps, words)
        self._sum(given, results, ids, weights, self._in_l2, is_sorted=True)

    def _dispatch_sorted(self, given: Operands, scratch: Scratch, results: Tensor) -> Dispatched:
        """Each row of input waits in its own row of `results`, which is written only after it."""
        spec, (x, x_scale), pairs = self._spec, given.batch[:2], len(results)
        queues = self._empty_queues(len(x), scratch, COUNTERS)
        ids, weights = self._route(given, scratch, None, queues, "with slots")
        rows, blocks = results.view(fp8.DTYPE)[:, : spec.hidden], parts(spec.hidden, BLOCK)
        if not self._by_token:
            scales = scratch.new(torch.float32, blocks, pairs)
        elif x.dtype == fp8.DTYPE:
            scales = present(x_scale)
        else:
            scales = scratch.new(torch.float32, 1, len(x))
        top_k, blocks_wide = spec.routing.top_k, power_of_two(blocks)
        sorting.sort_rows[len(x),](
            *(ids, queues.counts, queues.apart, *input_arguments(given.batch)),
            *(rows, scales, pairs, top_k, power_of_two(top_k), self._wide),
            *(spec.hidden, blocks_wide, rows.stride(0), self._by_token),
            **self._later,
            num_warps=parts(blocks_wide, QUANTIZE_BLOCKS),
        )
        return Dispatched(rows, scales, queues, ids, weights)
