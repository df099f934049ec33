"""Launches the kernels for MXFP8, MXFP4 and NVFP4."""

import torch
from torch import Tensor

from fi_compat.backends import factors
from fi_compat.backends.tensors import Batch, ExpertTensors, Projection, present
from fi_compat.backends.triton import configs, grouped, microscaled
from fi_compat.backends.triton.configs import SUM_WIDTH, Tiles
from fi_compat.backends.triton.launching import Launcher, broadcast_strides
from fi_compat.spec import LayerSpec, parts
from fi_compat.spec.gpus import Gpu


class MicroscaledRunner(Launcher):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        self._planes = 4 if spec.format.values_per_byte == 2 else 1
        self._format = {"PLANES": self._planes, "GROUP": spec.format.unit}
        layout = spec.layout
        self._layout = {
            "UP_FIRST": layout.up_first,
            "INTERLEAVED": layout.interleaved,
            "SHUFFLE": layout.shuffle,
        }

    def _launch(self, tensors: ExpertTensors, batch: Batch, out: Tensor) -> None:
        spec, device, tokens = self._spec, out.device, len(batch.x)
        pairs = tokens * spec.routing.top_k
        first, second = configs.choose_microscaled(spec, tokens, self._capability)
        terms = factors.terms(tensors, spec)
        gate, up, down = factors.global_scales(tensors, spec)

        def new(rows: int, columns: int) -> Tensor:
            return torch.empty((rows, columns), dtype=torch.bfloat16, device=device)

        x = new(tokens, spec.hidden)
        ids, weights, table = self._sort(tensors, batch, x, first.rows)
        h = new(pairs, spec.intermediate)
        self._gemm(x, tensors.first, (gate, up, *terms[:5], weights), table, h, first)
        del x  # Its memory can serve `results`.
        results = new(pairs, spec.hidden)
        self._gemm(h, tensors.second, (down, *[None] * 7), table, results, second)
        self._sum(results, ids, weights, terms.down_bias, out)

    def _sort(
        self, tensors: ExpertTensors, batch: Batch, x: Tensor, rows: int
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """Fill `x`, route, and return the ids, their weights and the table of tiles."""
        if rows == 1:
            ids, weights = self._route(tensors, batch, None, None, None, None)
            self._into_planes(batch, x, None)
            return ids, weights, (ids, ids)
        counts, queues = self._new_queues(len(x), x.device)
        self._into_planes(batch, x, counts)
        ids, weights = self._route(tensors, batch, counts, queues, None, None)
        table = self._new_table(len(ids), rows, x.device)
        grouped.list_tiles[len(table[0]),](
            *(counts, queues, queues.shape[1], *table, None, len(counts), rows),
            **self._later,
            num_warps=1,
        )
        return ids, weights, table

    def _into_planes(self, batch: Batch, x: Tensor, counts: Tensor | None) -> None:
        microscaled.into_planes[len(x) * parts(x.shape[1], SUM_WIDTH),](
            *(batch.x, batch.x_scale, *broadcast_strides(batch.x_scale), x, counts),
            LOCAL_WIDE=0 if counts is None else len(counts),
            HIDDEN=x.shape[1],
            WIDTH=SUM_WIDTH,
            **self._format,
            **(self._later if counts is None else self._first),
        )

    def _gemm(
        self,
        x: Tensor,
        matrix: Projection,
        epilogue: tuple[Tensor | None, ...],
        table: tuple[Tensor, Tensor],
        out: Tensor,
        tiles: Tiles,
    ) -> None:
        """The first GEMM is the one whose epilogue ends with the routing weights."""
        routing, is_first = self._spec.routing, epilogue[-1] is not None
        words = matrix.values.view(torch.int32) if self._planes > 1 else matrix.values
        microscaled.gemm_microscaled[len(table[0]) * parts(out.shape[1], tiles.width),](
            *(x, words, present(matrix.scale).view(torch.uint8), *epilogue, *table, out),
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
            **self._format,
            **self._layout,
            **self._later,
        )
