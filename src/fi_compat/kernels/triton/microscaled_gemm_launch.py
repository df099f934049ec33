"""Launches the grouped GEMMs for MXFP8, MXFP4 and NVFP4."""

import torch
from torch import Tensor

from fi_compat.kernels.common.configs import Grouped, Tiles
from fi_compat.kernels.common.launching import Path, Staged, Table
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.triton import microscaled_gemm
from fi_compat.spec import LayerSpec, parts
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import Projection


class MicroscaledPath(Path):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        self._planes, layout = 4 if spec.format.element == "e2m1" else 1, spec.layout
        self._both = self._later | {
            "PLANES": self._planes,
            "GROUP": self._group,
            "UP_FIRST": layout.up_first,
            "INTERLEAVED": layout.interleaved,
            "SHUFFLE": layout.shuffle,
        }

    def launch(self, given: Operands, scratch: Scratch, config: Grouped) -> None:
        tensors, (gate, up, down), terms, _, out = given
        spec, (first, second) = self._spec, config
        pairs = len(out) * spec.routing.top_k
        results = scratch.lasting(torch.bfloat16, pairs, spec.hidden)
        until_results = scratch.within(results)
        x = until_results.new(torch.bfloat16, *out.shape)
        queues = self._empty_queues(len(x), until_results)
        staged = Staged("bf16 in planes", x, planes=self._planes)
        ids, weights = self._route(given, scratch, staged, queues)
        table = self._new_table(pairs, first.rows, scratch)
        self._list_tiles(queues, table)
        h = scratch.lasting(torch.bfloat16, pairs, spec.intermediate)
        self._gemm(x, tensors.first, (gate, up, *terms[:5], weights), table, h, first)
        self._gemm(h, tensors.second, (down, *[None] * 7), table, results, second)
        self._sum(given, results, ids, weights)

    def _gemm(
        self,
        x: Tensor,
        matrix: Projection,
        epilogue: tuple[Tensor | None, ...],
        table: Table,
        out: Tensor,
        tiles: Tiles,
    ) -> None:
        """The first GEMM is the one whose epilogue ends with the routing weights."""
        routing, is_first = self._spec.routing, epilogue[-1] is not None
        microscaled_gemm.gemm_microscaled[len(table.experts) * parts(out.shape[1], tiles.width),](
            *(x, *self._values_and_groups(matrix), *epilogue, *table, out),
            ACTIVATION=self._spec.activation.__name__ if is_first else "",
            PAIRS_PER_ROW=routing.top_k if is_first else 1,
            ON_INPUT=is_first and routing.weight_on_input,
            COLUMNS=out.shape[1],
            DEPTH=x.shape[1],
            ROWS=tiles.rows,
            WIDTH=tiles.width,
            STEP=tiles.depth // self._planes,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **self._both,
        )
