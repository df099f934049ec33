"""What an expert does between its two matrices. `numerics.activations` has the arithmetic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Activation:
    name: str
    config_names: tuple[str, ...]
    """What a model's config.json calls it, as `hidden_act`."""


SWIGLU = Activation("SwiGLU", ("silu", "swish"))
