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
        for name in ("alpha", "beta", "limit"):
            value = getattr(self, name)
            if name == "limit" and value is None:
                continue
            if not (fits_fp32(value) and (name == "beta" or float(value) >= _SMALLEST_FP32)):
                expected = "a finite number" + " above zero" * (name != "beta")
                none = ", or None for no limit" * (name == "limit")
                raise InputError(
                    f"SwiGLU's {name} is {shown(value)}; expected {expected} that fp32 can "
                    f"hold{none}."
                )
            object.__setattr__(self, name, float(value))


@dataclass(frozen=True)
class GeGLU(Activation):
    """`gelu(gate) * up`, with the tanh approximation."""


@dataclass(frozen=True)
class ReLU2(Activation):
    """`relu(up) ** 2`. There are no gate rows."""

    gated = False


def terms_of(activation: Activation) -> dict[str, float]:
    """The fields that are not at their defaults."""
    kind = type(activation)
    return {name: each for name, each in vars(activation).items() if each != getattr(kind, name)}


def halves(activation: Activation | type[Activation]) -> int:
    """The first matrix's rows for each intermediate value."""
    return 2 if activation.gated else 1


SWIGLU = SwiGLU()
ACTIVATIONS = SwiGLU, GeGLU, ReLU2
