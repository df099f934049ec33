"""Launches the grouped GEMMs for MXFP8, MXFP4 and NVFP4."""

import torch
from torch import Tensor

from fi_compat.kernels.common.configs import Grouped, Tiles
from fi_compat.kernels.common.launching import Path, Table
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.triton import microscaled_gemm
from fi_compat.spec import LayerSpec, parts
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import Batch, ExpertTensors, Projection, scale_factors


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

    def launch(self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: Grouped) -> None:
        spec, (first, second) = self._spec, config
        terms = scale_factors.terms(tensors, spec)
        gate, up, down = scale_factors.global_scales(tensors, spec)

        x, scratch = torch.empty_like(out, dtype=torch.bfloat16), Scratch(out, batch)
        queues = self._empty_queues(len(x), scratch)
        ids, weights = self._route(tensors, batch, x, None, queues, self._planes)
        table = self._new_table(len(ids), first.rows, scratch)
        self._list_tiles(queues, table)
        h = x.new_empty((len(ids), spec.intermediate))
        self._gemm(x, tensors.first, (gate, up, *terms[:5], weights), table, h, first)
        del x, queues  # Their memory can serve `results`.
        results = h.new_empty((len(ids), spec.hidden))
        self._gemm(h, tensors.second, (down, *[None] * 7), table, results, second)
        self._sum(results, ids, weights, terms.down_bias, out)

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
