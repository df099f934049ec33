"""Runs a batch through FlashInfer: staging, one call per slice of experts, and the sum."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fi_compat import fp8
from fi_compat.backends import staging
from fi_compat.backends.pack import Batch, Pack, is_plain
from fi_compat.backends.trtllm.caller import Caller
from fi_compat.backends.trtllm.shortcut import Shortcut, applies, delivered
from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.versions.route import ROW_SCALED, Recipe, Route

Extra = Mapping[str, object] | None


class TrtllmRunner:
    def __init__(
        self, features: Features, spec: LayerSpec, recipe: Recipe, device: torch.device, fused: bool
    ) -> None:
        """`fused`: stage with Triton kernels, not with PyTorch operations."""
        self._from_logits = _Path(features, spec, recipe.from_logits, device, fused)
        self.shortcut: Shortcut | None = None
        if applies(spec, recipe.from_logits):
            self.shortcut = Shortcut(spec, recipe.from_logits, self._from_logits.call, device)
        self._pre_routed = self._from_logits
        if recipe.pre_routed not in (None, recipe.from_logits):
            assert recipe.pre_routed is not None
            self._pre_routed = _Path(features, spec, recipe.pre_routed, device, fused)

    def __call__(self, pack: Pack, batch: Batch, out: Tensor | None, extra: Extra = None) -> Tensor:
        path = self._pre_routed if batch.logits is None else self._from_logits
        tokens, most = batch.x.shape[0], path.max_tokens
        if tokens <= most:
            return path.run(pack, batch, out, extra)
        out = batch.new_output() if out is None else out
        for start in range(0, tokens, most):
            chunk = slice(start, start + most)
            path.run(pack, batch.chunk(chunk), out[chunk], extra)
        return out

    def unaltered(
        self, pack: Pack, batch: Batch, out: Tensor | None, extra: Extra
    ) -> Tensor | Sequence[Tensor]:
        """Make one call and return all that it returns, for options that change the result."""
        return self._from_logits.call_once(pack, batch, out, extra)


class _Path:
    def __init__(
        self, features: Features, spec: LayerSpec, route: Route, device: torch.device, fused: bool
    ) -> None:
        self.max_tokens = route.max_tokens
        self._spec, self._route, self._direct = spec, route, route.direct
        self._slices = route.slices(spec)
        self.call = Caller(features, spec, route, device)
        self._block, self._per_tensor = route.kernel == "block", route.kernel == "per-tensor"
        self._row_scaled = route.kernel in ROW_SCALED
        self._stage, self._combine = staging.stage, staging.combine
        if fused:
            from fi_compat.backends.triton import staging as kernels

            self._stage, self._combine = kernels.stage, kernels.combine

    def run(self, pack: Pack, batch: Batch, out: Tensor | None, extra: Extra) -> Tensor:
        if self._per_tensor and batch.x_scale is not None:
            pack = _for_input_scale(pack, batch.x_scale)
        dtype = batch.x.dtype if out is None else out.dtype
        if self._direct and dtype != torch.float16:
            return delivered(self.call_once(pack, batch, out, extra), out)

        staged = self._stage(self._route, self._spec, pack, batch)
        partials = []
        for experts, table in zip(self._slices, staged.tables, strict=True):
            part = pack if len(self._slices) == 1 else _slice(pack, experts)
            count = experts.stop - experts.start
            partials.append(
                delivered(self.call(part, count, *staged[:2], table, None, extra), None)
            )
        out = batch.new_output() if out is None else out
        self._combine(partials, staged, out)
        return out

    def call_once(
        self, pack: Pack, batch: Batch, out: Tensor | None, extra: Extra
    ) -> Tensor | Sequence[Tensor]:
        x, x_scale, table = batch[:3]
        if table is None or self._row_scaled or not self._is_ready(x, x_scale, table):
            staged = self._stage(self._route, self._spec, pack, batch)
            x, x_scale, table = staged.x, staged.x_scale, staged.tables[0]
        return self.call(pack, self._spec.local_experts, x, x_scale, table, out, extra)

    def _is_ready(self, x: Tensor, x_scale: Tensor | None, logits: Tensor) -> bool:
        if x.dtype != fp8.DTYPE or not (
            is_plain(x) and staging.logits_are_plain(self._route, logits)
        ):
            return False
        return not self._block or staging.scale_is_plain(self._spec, x, x_scale)


def _slice(pack: Pack, experts: slice) -> Pack:
    by_expert = pack._replace(bias=None, input_scale=None)
    return Pack._make(None if each is None else each[experts] for each in by_expert)


def _for_input_scale(pack: Pack, x_scale: Tensor) -> Pack:
    """The per-tensor scalars include the static input scale. Swap in the caller's."""
    assert pack.input_scale is not None
    assert pack.s1_gate is not None
    if x_scale.data_ptr() == pack.input_scale.data_ptr():
        return pack
    ratio = (x_scale / pack.input_scale)[0]
    return pack._replace(s1=pack.s1 * ratio, s1_gate=pack.s1_gate * ratio)
