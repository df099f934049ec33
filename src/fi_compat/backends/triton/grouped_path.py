"""Launches the grouped GEMMs for the FP8 formats that have fp32 scales."""

import torch
from torch import Tensor

from fi_compat.backends import factors
from fi_compat.backends.tensors import Batch, ExpertTensors, present
from fi_compat.backends.triton import grouped
from fi_compat.backends.triton.configs import Grouped, Specialised
from fi_compat.backends.triton.launching import Path, Table, broadcast_strides
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.spec.gpus import Gpu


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
        # Rows must be whole lines of the cache. Whether this pays is known only for Hopper.
        self._in_l2 = gpu.capability == (9, 0) and spec.hidden % 64 == 0
        self._down = both | {"IN_L2": self._in_l2}
        self._gate_up = both | {
            "K": spec.routing.top_k,
            "ON_INPUT": spec.routing.weight_on_input,
            "LOCAL_WIDE": self._wide,
            "ACTIVATION": spec.activation.__name__,
            "UP_FIRST": layout.up_first,
            "INTERLEAVED": layout.interleaved,
        }

    def launch(self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: Grouped) -> None:
        spec, (x, x_scale), (first, second) = self._spec, batch[:2], config
        tokens, pairs = len(x), len(x) * spec.routing.top_k
        # Before the first launch, since later ones do not wait for work in between.
        gate_scale, up_scale, down_scale = factors.fp32_scales(tensors, spec)
        terms = factors.terms(tensors, spec)

        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=out.device)

        if x.dtype != fp8.DTYPE:
            x = new(fp8.DTYPE, *x.shape)
            x_scale = new(torch.float32, tokens, parts(spec.hidden, BLOCK)).t()
        elif x_scale is None:
            x_scale = torch.ones((1, 1), dtype=torch.float32, device=out.device)
        queues = self._empty_queues(tokens, out.device)
        ids, weights = self._route(tensors, batch, x, x_scale, queues)

        table = self._new_table(pairs, first.rows, out.device)
        tiles, across = len(table.experts), parts(spec.intermediate, first.width)
        h = new(fp8.DTYPE, pairs, spec.intermediate), new(torch.float32, pairs, across)
        w = tensors.first.values
        if isinstance(first, Specialised):
            progress = new(torch.int32, 4)
            self._list_tiles(queues, table, progress)
            w_scale = present(tensors.first.scale)
            self._specialised(first, x, x_scale, w, w_scale, table, progress, *h, weights)
        else:
            grouped.gate_up[tiles * across,](
                *(x, x_scale, *broadcast_strides(x_scale)),
                *(w, gate_scale, up_scale, up_scale.stride(0), *terms[:5]),
                *(weights, *queues, *table, *h),
                **self._gate_up,
                **first.arguments(),
            )
        del x, x_scale, queues  # Their memory can serve `results`.

        results, w = new(torch.bfloat16, pairs, spec.hidden), tensors.second.values
        if isinstance(second, Specialised):
            self._specialised(second, h[0], h[1].t(), w, down_scale, table, progress, results)
        else:
            across = parts(spec.hidden, second.width * second.repeats)
            grouped.down[tiles * (first.rows // second.rows) * across,](
                *(*h, w, down_scale, *table, results),
                **self._down,
                TILE_ROWS=first.rows,
                DEPTH=first.width,
                REPEATS=second.repeats,
                **second.arguments(),
            )
        self._sum(results, ids, weights, terms.down_bias, out, self._in_l2)

    def _specialised(
        self,
        order: Specialised,
        x: Tensor,
        x_scale: Tensor,
        w: Tensor,
        w_scale: Tensor,
        table: Table,
        progress: Tensor,
        out: Tensor,
        out_scale: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Launch either GEMM. The first is the one with `out_scale` and `weights`."""
        from fi_compat.backends.triton import hopper

        spec, gated = self._spec, out_scale is not None
        hopper.gemm[multiprocessors(out.device),](
            *(x, x_scale, *broadcast_strides(x_scale), hopper.blocks_of(w), w_scale),
            *(*table, progress, out, out_scale, weights),
            PAIRS_PER_ROW=spec.routing.top_k if gated else 1,
            STEPS=w.shape[2] // BLOCK,
            BLOCKS=w.shape[1] // BLOCK,
            GATED=gated,
            UP_FIRST=gated and spec.layout.up_first,
            ON_INPUT=gated and spec.routing.weight_on_input,
            BAND=order.band,
            **hopper.LAUNCH,
            **self._later,
        )


def multiprocessors(device: torch.device) -> int:
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count
