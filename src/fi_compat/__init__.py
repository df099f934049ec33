"""One FP8 mixture-of-experts call that is right on every FlashInfer build.

Names load on first use, so that the probe and the command line do not import torch.
"""

import importlib
from typing import TYPE_CHECKING

from fi_compat.errors import FiCompatError, FiCompatWarning, InputError, UnsupportedError

if TYPE_CHECKING:
    from fi_compat.checkpoints.loading import load_layer
    from fi_compat.features import Features, probe
    from fi_compat.layer import Layer, fp8_moe, prepare
    from fi_compat.models import ModelDescription, describe_model, register_family
    from fi_compat.module import Experts
    from fi_compat.plan import Plan
    from fi_compat.rebinding import rebind
    from fi_compat.routers import (
        HashRouter,
        Llama4Router,
        Router,
        SigmoidRouter,
        SoftmaxRouter,
        SqrtSoftplusRouter,
        TopKRouter,
    )
    from fi_compat.spec.activations import GeGLU, ReLU2, SwiGLU, SwiGLUStep
    from fi_compat.weights import (
        BlockFp8Weights,
        Mxfp4Weights,
        Mxfp8Weights,
        Nvfp4Weights,
        PerChannelFp8Weights,
        PerTensorFp8Weights,
        Weights,
    )

__version__ = "0.2.0"
__all__ = [
    "BlockFp8Weights",
    "Experts",
    "Features",
    "FiCompatError",
    "FiCompatWarning",
    "GeGLU",
    "HashRouter",
    "InputError",
    "Layer",
    "Llama4Router",
    "ModelDescription",
    "Mxfp4Weights",
    "Mxfp8Weights",
    "Nvfp4Weights",
    "PerChannelFp8Weights",
    "PerTensorFp8Weights",
    "Plan",
    "ReLU2",
    "Router",
    "SigmoidRouter",
    "SoftmaxRouter",
    "SqrtSoftplusRouter",
    "SwiGLU",
    "SwiGLUStep",
    "TopKRouter",
    "UnsupportedError",
    "Weights",
    "describe_model",
    "fp8_moe",
    "load_layer",
    "prepare",
    "probe",
    "rebind",
    "register_family",
]

_MODULES = {
    "checkpoints.loading": ("load_layer",),
    "features": ("Features", "probe"),
    "layer": ("Layer", "fp8_moe", "prepare"),
    "models": ("ModelDescription", "describe_model", "register_family"),
    "module": ("Experts",),
    "plan": ("Plan",),
    "rebinding": ("rebind",),
    "routers": (
        "HashRouter",
        "Llama4Router",
        "Router",
        "SigmoidRouter",
        "SoftmaxRouter",
        "SqrtSoftplusRouter",
        "TopKRouter",
    ),
    "spec.activations": ("GeGLU", "ReLU2", "SwiGLU", "SwiGLUStep"),
    "weights": (
        "BlockFp8Weights",
        "Mxfp4Weights",
        "Mxfp8Weights",
        "Nvfp4Weights",
        "PerChannelFp8Weights",
        "PerTensorFp8Weights",
        "Weights",
    ),
}

if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> object:
        if name == "fused_moe":
            return importlib.import_module("fi_compat.fused_moe")
        for module, names in _MODULES.items():
            if name in names:
                # All of the module's names at once: torch.compile cannot trace a later import.
                loaded = importlib.import_module(f"fi_compat.{module}")
                globals().update({each: getattr(loaded, each) for each in names})
                return globals()[name]
        raise AttributeError(f"module 'fi_compat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
