"""The operator that torch.compile sees in place of a layer.

Weights are its inputs, and a string names the executor. Layers of one shape share that string, so
they share a compiled graph too.
"""

import hashlib

import torch
from torch import Tensor

from fi_compat.errors import UnsupportedError
from fi_compat.layer.executor import Executor
from fi_compat.tensors import Batch, ExpertTensors

_executors: dict[str, Executor] = {}


def register(executor: Executor) -> str:
    """Return the executor's name, which is the same in every process so that caches stay valid."""
    choice = executor.choice
    identity = executor.spec, choice.backend, choice.assessment.instructions, executor.device
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    _executors[name] = executor
    return name


def _run(
    x: Tensor,
    inputs: list[Tensor | None],
    tensors: list[Tensor | None],
    executor: str,
    dtype: torch.dtype,
) -> Tensor:
    if executor not in _executors:
        raise UnsupportedError(
            "This program was exported with a fi_compat layer that has not been prepared in this "
            "process. Call fi_compat.prepare on the same weights, router, backend and device "
            "first. If fi_compat, FlashInfer or the GPU has changed since, export it again."
        )
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    return _executors[executor].launch(ExpertTensors.from_flat(tensors), Batch(x, *inputs), out)


def _fake(
    x: Tensor,
    inputs: list[Tensor | None],
    tensors: list[Tensor | None],
    executor: str,
    dtype: torch.dtype,
) -> Tensor:
    return torch.empty(x.shape, dtype=dtype, device=x.device)


fp8_moe = torch.library.custom_op(
    "fi_compat::fp8_moe",
    _run,
    mutates_args=(),
    schema="(Tensor x, Tensor?[] inputs, Tensor?[] tensors, str executor, ScalarType dtype) "
    "-> Tensor",
)
fp8_moe.register_fake(_fake)
