"""Reads a vLLM layer's parameters, as a checkpoint has filled them, as our weights."""

from typing import Any

import torch
from torch import Tensor

from fi_compat.integrations.engines.vllm_backend.protocols import Experts
from fi_compat.spec.activations import Activation, GeGLU, ReLU2, SwiGLU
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
    "GELU_TANH": GeGLU(),
    "RELU2_NO_MUL": ReLU2(),
}
"""By vLLM's names. A SwiGLU's terms hold unless the layer has its own."""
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
_BY_ROW = "gate_up", "gate_up_scale", "gate_up_bias"


def found_in(layer: Experts) -> dict[str, tuple[str, Tensor]]:
    """By our name for it, each parameter with vLLM's."""
    return {
        ours.format(matrix): (theirs, parameter)
        for matrix, prefix in _MATRICES.items()
        for theirs, ours in _NAMES.items()
        if (parameter := getattr(layer, f"{prefix}_{theirs}", None)) is not None
    }


def is_interleaved(layer: Experts) -> bool:
    """gpt-oss has gate and up rows in turn."""
    return layer.activation.name == "SWIGLUOAI"


def make_scales_valid(layer: Experts) -> None:
    """vLLM's dummy weights have negative scales, which no checkpoint has."""
    for name, (_, parameter) in found_in(layer).items():
        if name.endswith("_scale"):
            parameter.data.fill_(127 if parameter.dtype == torch.uint8 else 1)


def weights_of(layer: Experts, is_weight_only: bool) -> Weights:
    tensors: dict[str, Any] = {
        name: 1 / parameter.data if theirs in _RECIPROCALS else parameter.data
        for name, (theirs, parameter) in found_in(layer).items()
    }
    first, second = (tensors.pop(f"{matrix}_input_scale", None) for matrix in _MATRICES)
    if first is not None and not is_weight_only:  # vLLM makes these even where it loads none.
        tensors |= {"input_scale": first.view(len(first), -1).amax(1), "down_input_scale": second}
    kind = _kind(tensors["gate_up"], tensors["gate_up_scale"])
    if kind is PerChannelFp8Weights:
        tensors |= {name: tensors[name][..., 0] for name in ("gate_up_scale", "down_scale")}
    if is_interleaved(layer):
        is_by_row = kind not in (BlockFp8Weights, PerTensorFp8Weights)
        for name in tensors.keys() & (_BY_ROW if is_by_row else _BY_ROW[::2]):
            tensors[name] = tensors[name].unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
    return kind(**tensors, num_experts=layer.global_num_experts, activation=_activation(layer))


def _kind(values: Tensor, scale: Tensor) -> type[Weights]:
    if values.dtype == torch.uint8:
        return Mxfp4Weights if scale.dtype == torch.uint8 else Nvfp4Weights
    if scale.dtype == torch.uint8:
        return Mxfp8Weights
    if scale.ndim < 3:
        return PerTensorFp8Weights
    return PerChannelFp8Weights if scale.shape[1] == values.shape[1] else BlockFp8Weights


def _activation(layer: Experts) -> Activation:
    usual = ACTIVATIONS[layer.activation.name]
    if not isinstance(usual, SwiGLU):
        return usual
    return SwiGLU(
        usual.alpha if layer.swiglu_alpha is None else layer.swiglu_alpha,
        usual.beta if layer.swiglu_beta is None else layer.swiglu_beta,
        usual.limit if layer.swiglu_limit is None else layer.swiglu_limit,
    )
