"""Launches the kernels for the FP8 formats that have fp32 scales."""

import torch
from torch import Tensor

from fi_compat.backends import factors
from fi_compat.backends.tensors import Batch, ExpertTensors, is_plain, present
from fi_compat.backends.triton import configs, dispatch, few_tokens, grouped
from fi_compat.backends.triton.launching import Launcher, broadcast_strides
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.spec.gpus import Gpu


class TritonRunner(Launcher):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        self._specialisable = configs.can_specialise(spec, gpu.capability)
        layout = spec.layout
        self._down = self._later | {
            "HIDDEN": spec.hidden,
            "INNER": spec.intermediate,
            "SCALE_ROWS": spec.format.weight_scale.rows or 0,
            "SHUFFLE": layout.shuffle,
            "BLOCKED": layout.blocked,
        }
        self._gate_up = self._down | {
            "K": spec.routing.top_k,
            "ON_INPUT": spec.routing.weight_on_input,
            "ACTIVATION": spec.activation.__name__,
            "UP_FIRST": layout.up_first,
            "INTERLEAVED": layout.interleaved,
        }

    def _launch(self, tensors: ExpertTensors, batch: Batch, out: Tensor) -> None:
        # Hopper's copy engine needs aligned weights, which a view of a larger buffer may not be.
        specialised = (
            self._specialisable
            and is_plain(tensors.first.values)
            and is_plain(tensors.second.values)
        )
        config = configs.choose(self._spec, batch.x.shape[0], self._capability, specialised)
        self.run(tensors, batch, out, config)

    def run(
        self,
        tensors: ExpertTensors,
        batch: Batch,
        out: Tensor,
        config: configs.Grouped | configs.FewTokens,
    ) -> Tensor:
        if isinstance(config, configs.FewTokens):
            self._few_tokens(tensors, batch, out, config)
        else:
            self._grouped(tensors, batch, out, config)
        return out

    def _few_tokens(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: configs.FewTokens
    ) -> None:
        spec, tokens = self._spec, batch.x.shape[0]
        # Before the first launch, since later ones do not wait for work in between.
        gate_scale, up_scale, down_scale = factors.fp32_scales(tensors, spec)
        terms = factors.terms(tensors, spec)
        ids, weights = self._route(tensors, batch, None, None, None, None)
        h = weights.new_empty((len(ids), spec.intermediate), dtype=torch.bfloat16)
        first, second = config
        few_tokens.gate_up[spec.intermediate // first.width, len(ids)](
            *self._first_operands(
                batch.x, batch.x_scale, tensors.first.values, gate_scale, up_scale
            ),
            *terms[:5],
            ids,
            weights,
            h,
            **self._gate_up,
            WIDTH=first.width,
            RUNS=first.runs,
            num_warps=first.warps,
        )
        few_tokens.down[spec.hidden // second.width, tokens](
            h,
            tensors.second.values,
            down_scale,
            terms.down_bias,
            ids,
            weights,
            out,
            K=spec.routing.top_k,
            ON_INPUT=spec.routing.weight_on_input,
            **self._down,
            WIDTH=second.width,
            RUNS=second.runs,
            num_warps=second.warps,
        )

    def _grouped(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: configs.Grouped
    ) -> None:
        spec, (x, x_scale), (first, second) = self._spec, batch[:2], config
        tokens, pairs = x.shape[0], x.shape[0] * spec.routing.top_k
        gate_scale, up_scale, down_scale = factors.fp32_scales(tensors, spec)
        terms = factors.terms(tensors, spec)

        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=out.device)

        counts, queues = self._new_queues(tokens, out.device)
        wide, capacity = len(counts), queues.shape[1]
        fresh: tuple[Tensor, Tensor] | tuple[None, None] = None, None
        if x.dtype != fp8.DTYPE:
            fresh = new(fp8.DTYPE, *x.shape), new(torch.float32, tokens, parts(spec.hidden, BLOCK))
            x, x_scale = fresh[0], fresh[1].t()
        elif x_scale is None:
            x_scale = torch.ones((1, 1), dtype=torch.float32, device=out.device)
        dispatch.clear[1,](counts, wide, **self._first, num_warps=1)
        ids, weights = self._route(tensors, batch, counts, queues, *fresh)

        table = self._new_table(pairs, first.rows, out.device)
        tiles = len(table[0])
        across = parts(spec.intermediate, first.width)
        h = new(fp8.DTYPE, pairs, spec.intermediate), new(torch.float32, pairs, across)
        if first == configs.SPECIALISED:
            progress = new(torch.int32, 4)
            grouped.list_tiles[tiles,](
                *(counts, queues, capacity, *table, progress, wide, first.rows),
                **self._later,
                num_warps=1,
            )
            self._specialised(
                x,
                x_scale,
                tensors.first.values,
                present(tensors.first.scale),
                (*table, progress),
                *h,
                weights,
            )
        else:
            grouped.gate_up[tiles * across,](
                *self._first_operands(x, x_scale, tensors.first.values, gate_scale, up_scale),
                *terms[:5],
                *(weights, counts, queues, capacity, *table, *h),
                **self._gate_up,
                LOCAL_WIDE=wide,
                **first.arguments(),
            )
        del x, x_scale, fresh, queues  # Their memory can serve `results`.

        results = new(torch.bfloat16, pairs, spec.hidden)
        if second == configs.SPECIALISED:
            self._specialised(
                h[0], h[1].t(), tensors.second.values, down_scale, (*table, progress), results
            )
        else:
            across = parts(spec.hidden, second.width * second.repeats)
            grouped.down[tiles * (first.rows // second.rows) * across,](
                *(*h, tensors.second.values, down_scale, *table, results),
                **self._down,
                TILE_ROWS=first.rows,
                DEPTH=first.width,
                REPEATS=second.repeats,
                **second.arguments(),
            )
        self._sum(results, ids, weights, terms.down_bias, out)

    def _specialised(
        self,
        x: Tensor,
        x_scale: Tensor,
        w: Tensor,
        w_scale: Tensor,
        work: tuple[Tensor, Tensor, Tensor],
        out: Tensor,
        out_scale: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Launch either GEMM. The first is the one with `out_scale` and `weights`."""
        from fi_compat.backends.triton import hopper

        spec, gated = self._spec, out_scale is not None
        rows, depth = (
            (2 * spec.intermediate, spec.hidden) if gated else (spec.hidden, spec.intermediate)
        )
        hopper.gemm[multiprocessors(out.device),](
            *(x, x_scale, *broadcast_strides(x_scale), hopper.blocks_of(w), w_scale),
            *(*work, out, out_scale, weights),
            PAIRS_PER_ROW=spec.routing.top_k if gated else 1,
            STEPS=depth // BLOCK,
            BLOCKS=rows // BLOCK,
            GATED=gated,
            UP_FIRST=gated and spec.layout.up_first,
            ON_INPUT=gated and spec.routing.weight_on_input,
            **hopper.LAUNCH,
            **self._later,
        )

    def _first_operands(
        self, x: Tensor, x_scale: Tensor | None, values: Tensor, gate: Tensor, up: Tensor
    ) -> tuple[object, ...]:
        operands = values, gate, up, up.stride(0)
        return x, self._spec.hidden, x_scale, *broadcast_strides(x_scale), *operands


def multiprocessors(device: torch.device) -> int:
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count
