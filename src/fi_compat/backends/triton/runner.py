"""The triton backend: allocates scratch memory and launches the kernels. Never reads the device."""

import torch
from torch import Tensor

from fi_compat.backends.base import Extra, Runner
from fi_compat.backends.tensors import Batch, ExpertTensors, fp32_scales, is_plain, present
from fi_compat.backends.triton import choosing, configs, dispatch, few_tokens, grouped
from fi_compat.backends.triton.configs import QUANTIZE_BLOCKS, SUM_WIDTH
from fi_compat.backends.triton.language import FUSED, HAS_DEPENDENT_LAUNCH, power_of_two
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.spec.gpus import Gpu

# Bounds the scratch memory of a very long batch. Chunks this long lose nothing in speed.
_MAX_TOKENS = 32_768


class TritonRunner(Runner):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        self._spec, self._capability = spec, gpu.capability
        self._specialisable = configs.can_specialise(spec, gpu.capability)
        can_overlap = HAS_DEPENDENT_LAUNCH and gpu.capability >= (9, 0)
        overlap = can_overlap and spec.hints.enable_pdl is not False
        # The first kernel of a call is launched in the ordinary way: all earlier work is then done.
        self._first: dict[str, object] = {"OVERLAP": overlap, **FUSED}
        self._later = self._first | ({"launch_pdl": True} if overlap else {})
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
            "UP_FIRST": layout.up_first,
            "INTERLEAVED": layout.interleaved,
        }

    def sizes_to_check(self, pre_routed: bool) -> list[int]:
        spec, loads = self._spec, configs.LOADS_FOR_EVERY_TILE
        sizes = (parts(load * spec.num_experts, spec.routing.top_k) for load in loads)
        return [min(size, spec.hints.longest_batch) for size in sizes]

    def __call__(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra = None
    ) -> Tensor:
        out = batch.new_output() if out is None else out
        tokens = batch.x.shape[0]
        if tokens > _MAX_TOKENS:
            size = parts(tokens, parts(tokens, _MAX_TOKENS))
            for start in range(0, tokens, size):
                chunk = slice(start, start + size)
                self(tensors, batch.chunk(chunk), out[chunk])
            return out
        # Hopper's copy engine needs aligned weights, which a view of a larger buffer may not be.
        specialised = (
            self._specialisable
            and is_plain(tensors.first.values)
            and is_plain(tensors.second.values)
        )
        config = configs.choose(self._spec, tokens, self._capability, specialised)
        return self.run(tensors, batch, out, config)

    def run(
        self,
        tensors: ExpertTensors,
        batch: Batch,
        out: Tensor,
        config: configs.Grouped | configs.FewTokens,
    ) -> Tensor:
        if not is_plain(batch.x):
            batch = batch._replace(x=batch.x.clone(memory_format=torch.contiguous_format))
        if isinstance(config, configs.FewTokens):
            self._few_tokens(tensors, batch, out, config)
        else:
            self._grouped(tensors, batch, out, config)
        return out

    def _few_tokens(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: configs.FewTokens
    ) -> None:
        spec, tokens = self._spec, batch.x.shape[0]
        ids, weights = self._route(tensors, batch, None, None, None, None)
        h = weights.new_empty((len(ids), spec.intermediate), dtype=torch.bfloat16)
        first, second = config
        gate_scale, up_scale, down_scale = fp32_scales(tensors, spec)
        few_tokens.gate_up[spec.intermediate // first.width, len(ids)](
            *self._first_operands(
                batch.x, batch.x_scale, tensors.first.values, gate_scale, up_scale
            ),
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
            ids,
            out,
            K=spec.routing.top_k,
            **self._down,
            WIDTH=second.width,
            RUNS=second.runs,
            num_warps=second.warps,
        )

    def _grouped(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: configs.Grouped
    ) -> None:
        spec, (x, x_scale), (first, second) = self._spec, batch[:2], config
        tokens, top_k, on_input = x.shape[0], spec.routing.top_k, spec.routing.weight_on_input
        gate_scale, up_scale, down_scale = fp32_scales(tensors, spec)
        pairs, wide = tokens * top_k, power_of_two(spec.local_experts)

        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=out.device)

        # A token is in an expert's queue once at most, unless its duplicates cannot be merged.
        capacity = pairs if on_input else tokens
        counts, queues = new(torch.int32, wide), new(torch.int32, spec.local_experts, capacity)
        fresh: tuple[Tensor, Tensor] | tuple[None, None] = None, None
        if x.dtype != fp8.DTYPE:
            fresh = new(fp8.DTYPE, *x.shape), new(torch.float32, tokens, parts(spec.hidden, BLOCK))
            x, x_scale = fresh[0], fresh[1].t()
        elif x_scale is None:
            x_scale = torch.ones((1, 1), dtype=torch.float32, device=out.device)
        dispatch.clear[1,](counts, wide, **self._first, num_warps=1)
        ids, weights = self._route(tensors, batch, counts, queues, *fresh)

        started = min(pairs, spec.local_experts)
        tiles = started + (pairs - started) // first.rows
        table = new(torch.int32, tiles), new(torch.int32, tiles, first.rows)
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
        dispatch.weighted_sum[tokens * parts(spec.hidden, SUM_WIDTH),](
            results, ids, weights, out, top_k, on_input, spec.hidden, SUM_WIDTH, **self._later
        )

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

    def _route(
        self,
        tensors: ExpertTensors,
        batch: Batch,
        counts: Tensor | None,
        queues: Tensor | None,
        x_out: Tensor | None,
        x_scale_out: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        spec, x = self._spec, batch.x
        pairs = x.shape[0] * spec.routing.top_k
        ids = torch.empty(pairs, dtype=torch.int32, device=x.device)
        weights = torch.empty(pairs, dtype=torch.float32, device=x.device)
        helpers = 0 if x_out is None else parts(spec.hidden, BLOCK * QUANTIZE_BLOCKS)
        dispatch.route_and_quantize[x.shape[0] * (1 + helpers),](
            **choosing.arguments(spec, tensors, batch),
            ids=ids,
            weights=weights,
            counts=counts,
            queues=queues,
            capacity=0 if queues is None else queues.shape[1],
            x=x,
            x_stride=spec.hidden,
            x_out=x_out,
            x_scale_out=x_scale_out,
            HIDDEN=spec.hidden,
            PARTS=helpers,
            BLOCKS=QUANTIZE_BLOCKS,
            **(self._first if counts is None else self._later),
            num_warps=1,
        )
        return ids, weights

    def _first_operands(
        self, x: Tensor, x_scale: Tensor | None, values: Tensor, gate: Tensor, up: Tensor
    ) -> tuple[object, ...]:
        operands = values, gate, up, up.stride(0)
        return x, self._spec.hidden, x_scale, *broadcast_strides(x_scale), *operands


def multiprocessors(device: torch.device) -> int:
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def broadcast_strides(scale: Tensor | None) -> tuple[int, ...]:
    if scale is None:
        return 0, 0
    return tuple(step * (size > 1) for size, step in zip(scale.shape, scale.stride(), strict=True))
