"""Runs a batch on the kernels that suit its size."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fi_compat.backends.base import Extra, Runner
from fi_compat.errors import warn_once
from fi_compat.kernels.common import configs, replaying
from fi_compat.kernels.common.configs import MAX_TOKENS, Config, FewTokens, Grouped, Hopper, Step
from fi_compat.kernels.common.language import OtherKernelError
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.sm90 import driver
from fi_compat.kernels.sm90.fp4_launch import HopperFp4Path
from fi_compat.kernels.sm90.fp8_launch import HopperFp8Path
from fi_compat.kernels.triton.gemv_launch import FewTokensPath
from fi_compat.kernels.triton.grouped_gemm_launch import GroupedPath
from fi_compat.kernels.triton.microscaled_gemm_launch import MicroscaledPath
from fi_compat.spec import LayerSpec, parts
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import Batch, ExpertTensors, is_plain, present

_FULL_TILE = 128
"""Pairs per expert that fill the largest tiles."""


class TritonRunner(Runner):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        self._spec, self._recordings = spec, replaying.shared_by(spec, gpu)
        grouped = (MicroscaledPath if spec.format.is_microscaled else GroupedPath)(spec, gpu)
        self._hopper = (HopperFp4Path if spec.format.is_microscaled else HopperFp8Path)(spec, gpu)
        self._launchers: dict[type[Config], replaying.Launcher[Any]] = {
            FewTokens: FewTokensPath(spec, gpu).launch,
            Grouped: grouped.launch,
            Hopper: self._hopper.launch,
        }
        self._steps = configs.steps(spec, gpu.capability, _takes_hopper_kernel(spec, gpu))
        self._portable_steps = configs.steps(spec, gpu.capability)

    def sizes_to_check(self, pre_routed: bool) -> list[int]:
        spec = self._spec
        full_tiles = parts(_FULL_TILE * spec.num_experts, spec.routing.top_k)
        sizes = *(step.first for step in self._steps), full_tiles
        return [min(size, spec.hints.longest_batch) for size in sizes]

    def rehearse(self, tensors: ExpertTensors, batches: Sequence[Batch]) -> None:
        # No kernel here depends on a batch's types, but the router on whether it has logits.
        for batch in {batch.logits is None: batch for batch in reversed(batches)}.values():
            out = batch.new_output()
            allocate = functools.partial(out.new_empty, dtype=torch.uint8)
            for _, config in self._steps_for(tensors):
                given = self._operands(tensors, batch, out, config)
                self._launchers[type(config)](given, Scratch(allocate, out), config)

    def __call__(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra = None
    ) -> Tensor:
        out = batch.new_output() if out is None else out
        tokens = batch.x.shape[0]
        if tokens > MAX_TOKENS:
            size = parts(tokens, parts(tokens, MAX_TOKENS))
            for start in range(0, tokens, size):
                chunk = slice(start, start + size)
                self(tensors, batch.chunk(chunk), out[chunk])
            return out
        if not is_plain(batch.x):
            batch = batch._replace(x=batch.x.clone(memory_format=torch.contiguous_format))
        config = configs.for_tokens(self._steps_for(tensors), tokens)
        try:
            return self.run(tensors, batch, out, config)
        except OtherKernelError as error:  # The batch is as it was, even if `out` is its input.
            self._hopper.failure = str(error)
            return self(tensors, batch, out)

    def run(self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: Config) -> Tensor:
        given = self._operands(tensors, batch, out, config)
        self._recordings.run(self._launchers[type(config)], given, config)
        return out

    def _operands(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor, config: Config
    ) -> Operands:
        is_fp8_gemm = not (isinstance(config, FewTokens) or self._spec.format.is_microscaled)
        return Operands.of(self._spec, tensors, batch, out, needs_scale=is_fp8_gemm)

    def _steps_for(self, tensors: ExpertTensors) -> list[Step]:
        if self._hopper.failure:
            _warn_of_slower_kernels(f"its own kernel failed with {self._hopper.failure}")
            return self._portable_steps
        # Hopper's TMA unit needs an alignment that a view of a larger buffer may lack.
        first, second = tensors.first, tensors.second
        is_aligned = is_plain(first.values) and is_plain(second.values)
        if self._spec.format.is_microscaled:
            is_aligned &= is_plain(present(first.scale)) and is_plain(present(second.scale))
        return self._steps if is_aligned else self._portable_steps


def _takes_hopper_kernel(spec: LayerSpec, gpu: Gpu) -> bool:
    if not configs.suits_hopper_kernel(spec, gpu.capability):
        return False
    if hindrance := driver.hindrance():
        _warn_of_slower_kernels(hindrance)
    return not hindrance


def _warn_of_slower_kernels(reason: str) -> None:
    warn_once(f"The triton backend takes slower kernels on Hopper: {reason}")
