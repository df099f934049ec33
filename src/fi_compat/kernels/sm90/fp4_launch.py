"""Runs a layer with four-bit weights: the router, the Hopper kernel, and the sum."""

import torch
from torch import Tensor

from fi_compat.kernels.common.configs import Hopper
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.sm90 import kernel, tensor_maps
from fi_compat.kernels.sm90.launch import COUNTERS, HopperPath
from fi_compat.spec import BLOCK, round_up
from fi_compat.spec.activations import halves
from fi_compat.tensors import Batch, ExpertTensors, scale_factors


class HopperFp4Path(HopperPath):
    def launch(self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: Hopper) -> None:
        spec, scratch = self._spec, Scratch(out, batch)
        pairs = len(out) * spec.routing.top_k
        # Before the first launch, since later ones do not wait for work in between.
        scales, terms = (
            scale_factors.global_scales(tensors, spec),
            scale_factors.terms(tensors, spec),
        )
        x = scratch.new(torch.bfloat16, len(out), round_up(spec.hidden, BLOCK))
        queues = self._empty_queues(len(out), scratch, COUNTERS)
        ids, weights = self._route(tensors, batch, x, None, queues, for_fragments=True)
        h = scratch.new(torch.bfloat16, pairs, round_up(spec.intermediate, BLOCK))
        results = out.new_empty((pairs, spec.hidden), dtype=torch.bfloat16)

        def arguments() -> kernel.Arguments:
            return kernel.arguments(
                tensor_maps.of_fp4(tensors.first.values, halves(spec.activation)),
                tensor_maps.of_fp4(tensors.second.values, 1),
                *(tensor_maps.UNUSED, tensor_maps.of_bf16_rows(h), x, None, 0, 0),
                *kernel.by_expert(scales),
                *kernel.floats(terms[:5]),
                *(weights, *queues, ids),
                *(h, None, results, pairs),
                *(tensors.first.scale, tensors.second.scale),
            )

        self._launch_gemms(config, terms, arguments, out.device)
        self._sum(results, ids, weights, terms.down_bias, out, self._in_l2, is_sorted=True)
