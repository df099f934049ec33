"""The operator that torch.compile sees in place of a layer.

Weights are its inputs, and a string names the runner. Layers of one shape share that string, so
they share a compiled graph too.
"""

import hashlib

import torch
from torch import Tensor

from fi_compat.backends.pack import Batch, Pack, Runner
from fi_compat.binding import Binding, on_device
from fi_compat.spec import LayerSpec

_runners: dict[str, Runner] = {}


def register(binding: Binding, spec: LayerSpec) -> str:
    """Return the runner's name, which is the same in every process so that caches stay valid."""
    plan = binding.plan
    identity = spec, plan.backend, plan.routing, plan.workarounds, binding.pack.w1.device
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    _runners[name] = binding.runner
    return name


def _run(
    x: Tensor,
    inputs: list[Tensor | None],
    pack: list[Tensor | None],
    runner: str,
    dtype: torch.dtype,
) -> Tensor:
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    if x.shape[0]:
        with on_device(x.device):
            _runners[runner](Pack._make(pack), Batch(x, *inputs), out)
    return out


def _fake(
    x: Tensor,
    inputs: list[Tensor | None],
    pack: list[Tensor | None],
    runner: str,
    dtype: torch.dtype,
) -> Tensor:
    return torch.empty(x.shape, dtype=dtype, device=x.device)


fp8_moe = torch.library.custom_op(
    "fi_compat::fp8_moe",
    _run,
    mutates_args=(),
    schema="(Tensor x, Tensor?[] inputs, Tensor?[] pack, str runner, ScalarType dtype) -> Tensor",
)
fp8_moe.register_fake(_fake)
