"""Launches the grouped GEMMs for the FP8 formats that have fp32 scales."""

import torch

from fi_compat.kernels.common.configs import Grouped
from fi_compat.kernels.common.launching import Path, broadcast_strides
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.triton import grouped_gemm
from fi_compat.numerics import fp8
from fi_compat.spec import LayerSpec, parts
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import present


class GroupedPath(Path):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        layout = spec.layout
        both = self._later | {
            "HIDDEN": spec.hidden,
            "INNER": spec.intermediate,
            "SCALE_ROWS": spec.format.weight_scale.rows or 0,
            "SHUFFLE": layout.shuffle,
            "BLOCKED": layout.blocked,
        }
        self._down = both | {"IN_L2": self._in_l2}
        self._gate_up = both | {
            "K": spec.routing.top_k,
            "ON_INPUT": spec.routing.weight_on_input,
            "LOCAL_WIDE": self._wide,
            "ACTIVATION": spec.activation.__name__,
            "UP_FIRST": layout.up_first,
            "INTERLEAVED": layout.interleaved,
        }

    def launch(self, given: Operands, scratch: Scratch, config: Grouped) -> None:
        tensors, (gate_scale, up_scale, down_scale), terms, _, out = given
        spec, (first, second) = self._spec, config
        pairs = len(out) * spec.routing.top_k
        results = scratch.lasting(torch.bfloat16, pairs, spec.hidden)
        x, x_scale, queues, ids, weights = self._dispatch_fp8(given, scratch.within(results))

        table = self._new_table(pairs, first.rows, scratch)
        tiles, across = len(table.experts), parts(spec.intermediate, first.width)
        h = scratch.new(fp8.DTYPE, pairs, spec.intermediate)
        h_scale = scratch.new(torch.float32, pairs, across)
        grouped_gemm.gate_up[tiles * across,](
            *(x, x_scale, *broadcast_strides(x_scale)),
            *(tensors.first.values, gate_scale, up_scale, present(up_scale).stride(0)),
            *terms[:5],
            *(weights, *queues, *table, h, h_scale),
            **self._gate_up,
            **first.arguments(),
        )

        across = parts(spec.hidden, second.width * second.repeats)
        grouped_gemm.down[tiles * (first.rows // second.rows) * across,](
            *(h, h_scale, tensors.second.values, down_scale, *table, results),
            **self._down,
            TILE_ROWS=first.rows,
            DEPTH=first.width,
            REPEATS=second.repeats,
            **second.arguments(),
        )
        self._sum(given, results, ids, weights, self._in_l2)
