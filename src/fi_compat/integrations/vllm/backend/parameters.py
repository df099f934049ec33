"""Reads a vLLM layer's parameters, as a checkpoint has filled them, as our weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_compat.integrations.vllm.backend.protocols import Experts
from fi_compat.spec.activations import (
    USUAL_STEP_LIMIT,
    Activation,
    GeGLU,
    ReLU2,
    SwiGLU,
    SwiGLUStep,
)
from fi_compat.weights import (
    BlockFp8Weights,
    Mxfp4Weights,
    Mxfp8Weights,
    Nvfp4Weights,
    PerChannelFp8Weights,
    PerTensorFp8Weights,
    Weights,
)

ACTIVATIONS: dict[str, Activation] = {
    "SILU": SwiGLU(),
    "SWIGLUOAI": SwiGLU(alpha=1.702, beta=1.0, limit=7.0),
    "SWIGLUOAI_UNINTERLEAVE": SwiGLU(),
    "SWIGLUSTEP": SwiGLUStep(USUAL_STEP_LIMIT),
    "GELU_TANH": GeGLU(),
    "RELU2_NO_MUL": ReLU2(),
}
"""By vLLM's names. The terms hold unless the layer has its own."""
_MATRICES = {"gate_up": "w13", "down": "w2"}
# vLLM's name for a tensor, after that of its matrix, and ours.
_NAMES = {
    "weight": "{}",
    "weight_packed": "{}",
    "weight_scale": "{}_scale",
    "weight_scale_inv": "{}_scale",  # Despite its name it multiplies.
    "weight_scale_2": "{}_global_scale",
    "weight_global_scale": "{}_global_scale",
    "input_scale": "{}_input_scale",
    "input_global_scale": "{}_input_scale",
    "bias": "{}_bias",
}
_RECIPROCALS = "weight_global_scale", "input_global_scale"


class Found(NamedTuple):
    name: str
    """vLLM's."""
    tensor: Tensor


def found_in(layer: Experts) -> dict[str, Found]:
    """Each parameter, by our name for it."""
    return {
        ours.format(matrix): Found(f"{prefix}_{theirs}", parameter)
        for matrix, prefix in _MATRICES.items()
        for theirs, ours in _NAMES.items()
        if (parameter := getattr(layer, f"{prefix}_{theirs}", None)) is not None
    }


def is_interleaved(layer: Experts) -> bool:
    """gpt-oss has gate and up rows in turn."""
    return layer.activation.name == "SWIGLUOAI"


def in_our_order(layer: Experts, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return _transposed(tensors, (-1, 2)) if is_interleaved(layer) else tensors


def in_vllms_order(layer: Experts, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return _transposed(tensors, (2, -1)) if is_interleaved(layer) else tensors


def _transposed(tensors: dict[str, Tensor], grid: tuple[int, int]) -> dict[str, Tensor]:
    """Read the rows of gate_up as that grid, by columns. What goes by row goes with them."""
    rows = tensors["gate_up"].shape[1:2]
    return tensors | {
        name: torch.unflatten(each, 1, grid).transpose(1, 2).flatten(1, 2)
        for name, each in tensors.items()
        if name.startswith("gate_up") and each.shape[1:2] == rows
    }


def make_scales_valid(layer: Experts) -> None:
    """vLLM's dummy weights have negative scales, which no checkpoint has."""
    for name, (_, parameter) in found_in(layer).items():
        if name.endswith("_scale"):
            parameter.data.fill_(127 if parameter.dtype == torch.uint8 else 1)


def weights_of(layer: Experts, found: dict[str, Found], is_weight_only: bool) -> Weights:
    given = {
        name: 1 / tensor.data if theirs.endswith(_RECIPROCALS) else tensor.data
        for name, (theirs, tensor) in found.items()
    }
    tensors: dict[str, Any] = in_our_order(layer, given)
    first, second = (tensors.pop(f"{matrix}_input_scale", None) for matrix in _MATRICES)
    if first is not None and not is_weight_only:  # vLLM makes these even where it loads none.
        tensors |= {"input_scale": first.view(len(first), -1).amax(1), "down_input_scale": second}
    kind = _kind(tensors["gate_up"], tensors["gate_up_scale"])
    if kind is PerChannelFp8Weights:
        tensors |= {name: tensors[name][..., 0] for name in ("gate_up_scale", "down_scale")}
    # vLLM keeps one for gate and one for up in any case. FlashInfer's limit needs them as one.
    activation = activation_of(layer)
    is_stepped = kind is PerTensorFp8Weights and isinstance(activation, SwiGLUStep)
    name = "gate_up_scale" if is_stepped else "gate_up_global_scale"
    both = tensors.get(name)
    if both is not None and both.ndim == 2 and torch.equal(both[:, 0], both[:, -1]):
        tensors[name] = both[:, 0]
    return kind(**tensors, num_experts=layer.global_num_experts, activation=activation)


def _kind(values: Tensor, scale: Tensor) -> type[Weights]:
    if values.dtype == torch.uint8:
        return Mxfp4Weights if scale.dtype == torch.uint8 else Nvfp4Weights
    if scale.dtype == torch.uint8:
        return Mxfp8Weights
    if scale.ndim < 3:
        return PerTensorFp8Weights
    return PerChannelFp8Weights if scale.shape[1] == values.shape[1] else BlockFp8Weights


def activation_of(layer: Experts) -> Activation:
    usual = ACTIVATIONS[layer.activation.name]
    if isinstance(usual, SwiGLUStep) and layer.swiglu_limit is not None:
        return SwiGLUStep(layer.swiglu_limit)
    if not isinstance(usual, SwiGLU):
        return usual
    return SwiGLU(
        usual.alpha if layer.swiglu_alpha is None else layer.swiglu_alpha,
        usual.beta if layer.swiglu_beta is None else layer.swiglu_beta,
        usual.limit if layer.swiglu_limit is None else layer.swiglu_limit,
    )
