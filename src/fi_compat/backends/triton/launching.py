"""What the triton backend's runners share: chunks, routing, and the final sum."""

from abc import abstractmethod

import torch
from torch import Tensor

from fi_compat.backends.base import Extra, Runner
from fi_compat.backends.tensors import Batch, ExpertTensors, is_plain
from fi_compat.backends.triton import choosing, configs, dispatch
from fi_compat.backends.triton.configs import QUANTIZE_BLOCKS, SUM_WIDTH
from fi_compat.backends.triton.language import FUSED, HAS_DEPENDENT_LAUNCH, power_of_two
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.spec.gpus import Gpu

# Bounds the scratch memory of a very long batch. Chunks this long lose nothing in speed.
_MAX_TOKENS = 32_768


class Launcher(Runner):
    """Allocates scratch memory and launches the kernels. Never reads the device."""

    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        self._spec, self._capability = spec, gpu.capability
        can_overlap = HAS_DEPENDENT_LAUNCH and gpu.capability >= (9, 0)
        overlap = can_overlap and spec.hints.enable_pdl is not False
        # The first kernel of a call is launched in the ordinary way: all earlier work is then done.
        self._first: dict[str, object] = {"OVERLAP": overlap, **FUSED}
        self._later = self._first | ({"launch_pdl": True} if overlap else {})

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
        if not is_plain(batch.x):
            batch = batch._replace(x=batch.x.clone(memory_format=torch.contiguous_format))
        self._launch(tensors, batch, out)
        return out

    @abstractmethod
    def _launch(self, tensors: ExpertTensors, batch: Batch, out: Tensor) -> None: ...

    def _new_queues(self, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each local expert's count of pairs, which is yet to be cleared, and its list of them."""
        spec = self._spec
        # A token is in an expert's queue once at most, unless its duplicates cannot be merged.
        capacity = tokens * spec.routing.top_k if spec.routing.weight_on_input else tokens
        return (
            torch.empty(power_of_two(spec.local_experts), dtype=torch.int32, device=device),
            torch.empty((spec.local_experts, capacity), dtype=torch.int32, device=device),
        )

    def _new_table(self, pairs: int, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each tile's expert and its pairs, for as many tiles as any routing can need."""
        started = min(pairs, self._spec.local_experts)
        tiles = started + (pairs - started) // rows
        return (
            torch.empty(tiles, dtype=torch.int32, device=device),
            torch.empty((tiles, rows), dtype=torch.int32, device=device),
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

    def _sum(
        self, results: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None, out: Tensor
    ) -> None:
        spec, routing = self._spec, self._spec.routing
        dispatch.weighted_sum[len(out) * parts(spec.hidden, SUM_WIDTH),](
            *(results, ids, weights, bias, out),
            *(routing.top_k, routing.weight_on_input, spec.hidden, SUM_WIDTH),
            **self._later,
        )


def broadcast_strides(scale: Tensor | None) -> tuple[int, ...]:
    if scale is None:
        return 0, 0
    return tuple(step * (size > 1) for size, step in zip(scale.shape, scale.stride(), strict=True))
