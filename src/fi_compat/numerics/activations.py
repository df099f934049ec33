"""Each activation's arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor

from fi_compat.spec.activations import SWIGLU, Activation

_FUNCTIONS: dict[Activation, Callable[[Tensor, Tensor], Tensor]] = {
    SWIGLU: lambda gate, up: torch.nn.functional.silu(gate) * up,
}
KNOWN = tuple(_FUNCTIONS)


def apply(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    return _FUNCTIONS[activation](gate, up)
