"""What an expert does between its two matrices. `numerics.activations` has the arithmetic.

The class says which activation it is. Its fields become *terms*: tensors beside the weights.
"""

from dataclasses import dataclass
from typing import ClassVar

from fi_compat.errors import InputError, fits_fp32, shown

BIASES = "gate_up_bias", "down_bias"
"""The terms that are not an activation's."""
_SMALLEST_FP32 = 2.0**-126


@dataclass(frozen=True)
class Activation:
    gated: ClassVar[bool] = True
    """The first matrix has gate rows and up rows. Otherwise it has one row for each value."""


@dataclass(frozen=True)
class SwiGLU(Activation):
    """`gate * sigmoid(alpha * gate) * (up + beta)`.

    Before that, `limit` caps the gate from above, and up on both sides.
    """

    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None

    def __post_init__(self) -> None:
        _check_term(self, "alpha")
        _check_term(self, "beta", positive=False)
        if self.limit is not None:
            _check_term(self, "limit", otherwise="None for no limit")


@dataclass(frozen=True)
class SwiGLUStep(Activation):
    """`min(silu(gate), limit) * clamp(up, -limit, limit)`: the gate is capped after SiLU.

    The limit has no default, so it is always a term.
    """

    limit: float

    def __post_init__(self) -> None:
        _check_term(self, "limit", otherwise="SwiGLU() for no limit")


@dataclass(frozen=True)
class GeGLU(Activation):
    """`gelu(gate) * up`, with the tanh approximation."""


@dataclass(frozen=True)
class ReLU2(Activation):
    """`relu(up) ** 2`. There are no gate rows."""

    gated = False


def _check_term(
    activation: Activation, name: str, positive: bool = True, otherwise: str = ""
) -> None:
    """Refuse a field that no kernel could hold, and make it a float."""
    value = getattr(activation, name)
    if not (fits_fp32(value) and (not positive or float(value) >= _SMALLEST_FP32)):
        raise InputError(
            f"{type(activation).__name__}'s {name} is {shown(value)}; expected a finite number"
            f"{' above zero' * positive} that fp32 can hold{otherwise and f', or {otherwise}'}."
        )
    object.__setattr__(activation, name, float(value))


def terms_of(activation: Activation) -> dict[str, float]:
    """The fields that are not at their defaults."""
    kind, fields = type(activation), vars(activation)
    return {name: each for name, each in fields.items() if each != getattr(kind, name, None)}


def halves(activation: Activation | type[Activation]) -> int:
    """The first matrix's rows for each intermediate value."""
    return 2 if activation.gated else 1


SWIGLU = SwiGLU()
ACTIVATIONS = SwiGLU, SwiGLUStep, GeGLU, ReLU2
USUAL_STEP_LIMIT = 7.0
"""What FlashInfer and vLLM take for `SwiGLUStep`'s limit where they are given none."""
