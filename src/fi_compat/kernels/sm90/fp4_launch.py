"""Runs a layer with four-bit weights: the router, the Hopper kernel, and the sum."""

import torch

from fi_compat.kernels.common.configs import Hopper
from fi_compat.kernels.common.launching import Staged
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.sm90 import kernel, tensor_maps
from fi_compat.kernels.sm90.launch import COUNTERS, HopperPath
from fi_compat.spec import BLOCK, round_up
from fi_compat.spec.activations import halves


class HopperFp4Path(HopperPath):
    def launch(self, given: Operands, scratch: Scratch, config: Hopper) -> None:
        spec, (tensors, scales, terms, _, out) = self._spec, given
        pairs = len(out) * spec.routing.top_k
        x = scratch.new(torch.bfloat16, len(out), round_up(spec.hidden, BLOCK))
        results = scratch.lasting(torch.bfloat16, pairs, spec.hidden)
        # The input has filled the output. See `wait_for_all_queues`, in scheduling.cuh.
        queues = self._empty_queues(len(out), scratch, COUNTERS, host=results)
        ids, weights = self._route(given, scratch, Staged("bf16 for fragments", x), queues)
        h = scratch.new(torch.bfloat16, pairs, round_up(spec.intermediate, BLOCK))

        maps = (
            tensor_maps.of_fp4(tensors.first.values, halves(spec.activation)),
            tensor_maps.of_fp4(tensors.second.values, 1),
            None,
            tensor_maps.of_bf16_rows(h),
        )
        words = (
            *(x, None, 0, 0),
            *(*kernel.by_expert(scales), *terms[:5]),
            *(weights, *queues, ids),
            *(h, None, results, pairs, False),
            *(tensors.first.scale, tensors.second.scale),
        )
        self._launch_gemms(given, config, maps, words)
        self._sum(given, results, ids, weights, self._in_l2, is_sorted=True)
