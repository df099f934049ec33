"""Runs a batch through FlashInfer: staging, one call per slice of experts, and the sum."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from fi_compat.backends.base import Extra, Runner
from fi_compat.backends.trtllm import staging
from fi_compat.backends.trtllm.caller import Caller, sizes_for_every_tile
from fi_compat.backends.trtllm.fast_path import FastPath
from fi_compat.backends.trtllm.repair import LeftOut, Repair
from fi_compat.backends.trtllm.staging import Staged
from fi_compat.errors import KnownDefectError, warn_once
from fi_compat.features import Features
from fi_compat.kernels.common import availability
from fi_compat.spec import LayerSpec, parts
from fi_compat.tensors import Batch, ExpertTensors, present
from fi_compat.versions import library
from fi_compat.versions.patches import autotuning
from fi_compat.versions.trtllm import kernels
from fi_compat.versions.trtllm.call_setup import CallSetup, Recipe


class TrtllmRunner(Runner):
    def __init__(
        self, features: Features, spec: LayerSpec, recipe: Recipe, device: torch.device
    ) -> None:
        library.load_module()
        fused = availability.launches_on(device)  # Otherwise PyTorch's operations do the staging.
        if device.type == "cuda" and not fused:
            warn_once(
                "Triton cannot run here, so quantising and routing for FlashInfer take several "
                f"PyTorch launches in place of one: {availability.hindrance(device)}"
            )
        paths: dict[CallSetup, _Path] = {}

        def path_for(setup: CallSetup) -> _Path:
            if setup.most_late is not None and device.type == "cuda" and not fused:
                setup = recipe.pre_routed or setup  # Its further call need not wait for the GPU.
            if setup not in paths:
                paths[setup] = _Path(features, spec, setup, device, fused)
            return paths[setup]

        self._from_logits = path_for(recipe.from_logits)
        self._pre_routed = path_for(recipe.pre_routed or recipe.from_logits)
        wide = recipe.wide_logits or recipe.from_logits
        self._wide_logits = wide if isinstance(wide, str) else path_for(wide)
        if self._wide_logits is not self._from_logits:
            self.logits_types = ("bfloat16",) if isinstance(wide, str) else ("bfloat16", "float32")
        self._is_prepared = not spec.drop_in
        self._needs_native_routing = not kernels.EMULATED.isdisjoint(spec.options)
        self._repair = Repair(spec, device, fused) if recipe.from_logits.repairs(spec) else None
        # Per-tensor weights on the block kernel take their input's scale in another shape.
        as_given = spec.format is recipe.from_logits.kernel.format and not spec.options
        if as_given and self._from_logits.fast_path.is_possible:
            self.shortcut = self._from_logits.shortcut

    def __call__(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra = None
    ) -> Tensor:
        path = self._path_of(batch)
        tokens, most = batch.x.shape[0], path.max_tokens
        if tokens <= most:
            out = path.run(tensors, batch, out, extra)
        else:
            out = batch.new_output() if out is None else out
            for start in range(0, tokens, most):
                chunk = slice(start, start + most)
                path.run(tensors, batch.chunk(chunk), out[chunk], extra)
        if self._repair is not None:
            self._repair(tensors, batch, out)
        return out

    def _path_of(self, batch: Batch) -> "_Path":
        if batch.logits is None:
            return self._pre_routed
        if batch.logits.dtype is torch.bfloat16:
            return self._from_logits
        if isinstance(self._wide_logits, str):
            raise KnownDefectError(
                f"routing_logits is {batch.logits.dtype}, which this FlashInfer would round to "
                "bf16, giving some tokens other experts. Our router would not, but "
                f"{self._wide_logits}. Upgrade to FlashInfer 0.6.8, or pass bf16 logits."
            )
        return self._wide_logits

    def takes_unaltered(self, batch: Batch) -> bool:
        path = self._path_of(batch)
        if path is not self._from_logits and self._needs_native_routing:
            return False
        return path.min_tokens <= len(batch.x) <= path.max_tokens

    def unaltered(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra
    ) -> Tensor | Sequence[Tensor]:
        return self._path_of(batch).call_once(tensors, batch, out, extra)

    def sizes_to_check(self, pre_routed: bool) -> Sequence[int]:
        return (self._pre_routed if pre_routed else self._from_logits).sizes_for_every_tile

    def rehearse(self, tensors: ExpertTensors, batches: Sequence[Batch]) -> None:
        # Staging depends on types and not on sizes, and a drop-in's first call brings its types.
        if self._is_prepared:
            for batch in batches:
                self._path_of(batch).rehearse(tensors, batch)

    def has_met_slow_values(self) -> bool:
        return self._repair is not None and self._repair.was_needed()

    def tuning(self) -> contextlib.AbstractContextManager[None]:
        library.tuner().clear_cache()
        return autotuning.tuning(skip_ops=())

    def untuned(self) -> contextlib.AbstractContextManager[None]:
        return library.untuned()


class _Path:
    """Runs batches as one call setup prescribes."""

    def __init__(
        self,
        features: Features,
        spec: LayerSpec,
        setup: CallSetup,
        device: torch.device,
        fused: bool,
    ) -> None:
        self.min_tokens, self.max_tokens = setup.min_tokens, setup.max_tokens
        self.sizes_for_every_tile = sizes_for_every_tile(features, spec, setup)
        self.fast_path = FastPath(spec, setup, device)
        self._spec, self._setup, self._direct = spec, setup, setup.direct
        self._slices, self._experts = setup.slices(spec), spec.local_experts
        # Calling a bound method takes less host time than calling the object.
        self._call = Caller(features, spec, setup, device).__call__
        self._accepts = self.fast_path.accepts
        self._static_input = setup.kernel.static_input
        self._add_left_out = None if setup.most_late is None else LeftOut(spec, setup, fused)
        self._stage, self._combine = staging.stage, staging.combine
        if fused:
            from fi_compat.backends.trtllm import triton_staging

            self._stage, self._combine = triton_staging.stage, triton_staging.combine

    def shortcut(
        self,
        tensors: ExpertTensors,
        x: Tensor,
        x_scale: Tensor | None,
        logits: Tensor,
        out: Tensor | None,
        extra: Extra,
    ) -> Tensor | None:
        if not self._accepts(x, x_scale, logits, out):
            return None
        result = self._call(tensors, self._experts, x, x_scale, logits, out, extra)
        return result if out is None and type(result) is Tensor else _delivered(result, out)

    def run(self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra) -> Tensor:
        if batch.x.shape[0] < self.min_tokens:
            return self._run_repeated(tensors, batch, out, extra)
        if self._static_input and batch.x_scale is not None:
            tensors = _for_input_scale(tensors, batch.x_scale, self._spec.activation.gated)
            batch = batch._replace(x_scale=None)
        dtype = batch.x.dtype if out is None else out.dtype
        if self._direct and dtype != torch.float16:
            return _delivered(self.call_once(tensors, batch, out, extra), out)

        staged = self._stage(self._setup, self._spec, tensors, batch)
        partials = []
        for experts, table in zip(self._slices, staged.tables, strict=True):
            part = tensors if len(self._slices) == 1 else tensors.of_experts(experts)
            count = experts.stop - experts.start
            result = self._call(part, count, staged.x, staged.x_scale, table, None, extra)
            partials.append(_delivered(result, None))
        out = batch.new_output() if out is None else out
        self._finish(tensors, partials, staged, out)
        return out

    def rehearse(self, tensors: ExpertTensors, batch: Batch) -> None:
        """`run` without FlashInfer."""
        if self._static_input:
            batch = batch._replace(x_scale=None)
        staged = self._stage(self._setup, self._spec, tensors, batch)
        shape = len(batch.x) * self._setup.rows, self._setup.padded_hidden or self._spec.hidden
        partials = [batch.x.new_empty(shape, dtype=torch.bfloat16)] * len(self._slices)
        for dtype in (torch.float16,) if self._direct else (torch.float16, torch.bfloat16):
            self._finish(tensors, partials, staged, torch.empty_like(batch.x, dtype=dtype))

    def _finish(
        self, tensors: ExpertTensors, partials: Sequence[Tensor], staged: Staged, out: Tensor
    ) -> None:
        self._combine(partials, staged, out)
        if self._add_left_out is not None:
            self._add_left_out(tensors, staged, out)

    def _run_repeated(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra
    ) -> Tensor:
        """Copies of a token go to the same experts, so they cost no further reading of weights."""
        tokens = len(batch.x)
        times = parts(self.min_tokens, tokens)
        x, *routing = (
            None if each is None else each.expand(times, -1, -1).flatten(0, 1)[: self.min_tokens]
            for each in (batch.x, *batch[2:])
        )
        longer = Batch(present(x), batch.x_scale, *routing)  # A per-tensor scale is one value.
        whole = None if out is None else out.new_empty(longer.x.shape)
        result = self.run(tensors, longer, whole, extra)[:tokens]
        return result if out is None else out.copy_(result)

    def call_once(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra
    ) -> Tensor | Sequence[Tensor]:
        x, x_scale, table = batch[:3]
        if table is None or not self._accepts(x, x_scale, table, None):
            staged = self._stage(self._setup, self._spec, tensors, batch)
            x, x_scale, table = staged.x, staged.x_scale, staged.tables[0]
        return self._call(tensors, self._experts, x, x_scale, table, out, extra)


def _delivered(result: Tensor | Sequence[Tensor], out: Tensor | None) -> Tensor:
    """Take FlashInfer's tensor, or the list announced for 0.8.0, and see that `out` is filled."""
    if not isinstance(result, Tensor):
        result = result[0]
    if out is None:
        return result
    return out if result is out or result.data_ptr() == out.data_ptr() else out.copy_(result)


def _for_input_scale(tensors: ExpertTensors, x_scale: Tensor, gated: bool) -> ExpertTensors:
    """The output scales and the limit include the static input scale. Swap in the caller's."""
    first, static = tensors.first, present(tensors.first.input_scale)
    if x_scale.data_ptr() == static.data_ptr():
        return tensors
    ratio = (x_scale / static)[0]
    up = present(first.output_scale) * ratio if gated else first.output_scale
    gate = present(first.gate_output_scale) * ratio
    limit = None if first.raw_limit is None else first.raw_limit / ratio
    swapped = first._replace(
        input_scale=x_scale, output_scale=up, gate_output_scale=gate, raw_limit=limit
    )
    return tensors._replace(first=swapped)
