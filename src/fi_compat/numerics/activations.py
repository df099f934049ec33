"""Each activation's arithmetic."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fi_compat.spec.activations import Activation, GeGLU, ReLU2, SwiGLU, SwiGLUStep

Term = Tensor | float | None


def _swiglu(
    gate: Tensor,
    up: Tensor,
    alpha: Term = None,
    beta: Term = None,
    limit: Term = None,
    up_limit: Term = None,
) -> Tensor:
    """`up_limit` is for up values in other units than the gate's."""
    if limit is not None:
        bound = limit if up_limit is None else up_limit
        gate, up = gate.clamp_max(limit), up.clamp_min(-bound).clamp_max(bound)
    swish = torch.nn.functional.silu(gate) if alpha is None else gate * (alpha * gate).sigmoid()
    return swish * (up if beta is None else up + beta)


def _swiglu_step(gate: Tensor, up: Tensor, limit: Tensor | float, up_limit: Term = None) -> Tensor:
    bound = limit if up_limit is None else up_limit
    return torch.nn.functional.silu(gate).clamp_max(limit) * up.clamp_min(-bound).clamp_max(bound)


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    """The tanh approximation, as a sigmoid: 1 + tanh has no digits left for a very low gate."""
    return gate * (math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)).sigmoid() * up


_FUNCTIONS: dict[type[Activation], Callable[..., Tensor]] = {
    SwiGLU: _swiglu,
    SwiGLUStep: _swiglu_step,
    GeGLU: _geglu,
    ReLU2: lambda up: up.relu().square(),
}


def apply(kind: type[Activation], first: Tensor, **terms: Term) -> Tensor:
    """`first` is the first GEMM's result, with the gate's values before the up ones."""
    given = {name: each for name, each in terms.items() if each is not None}
    return _FUNCTIONS[kind](*(first.chunk(2, dim=-1) if kind.gated else (first,)), **given)
