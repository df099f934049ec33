"""Quantisation at load: vLLM loads floats, or dequantises a checkpoint, and we quantise that."""

import importlib
from typing import cast

from torch import Tensor

from fi_compat.integrations.vllm.backend import parameters
from fi_compat.integrations.vllm.backend.protocols import Experts, OnlineMethod
from fi_compat.weights import (
    BlockFp8Weights,
    Mxfp4Weights,
    Mxfp8Weights,
    PerChannelFp8Weights,
    PerTensorFp8Weights,
)

_Kind = BlockFp8Weights | PerTensorFp8Weights | PerChannelFp8Weights | Mxfp8Weights | Mxfp4Weights
# By vLLM's method: our weights, and its name for their scales.
_KINDS: dict[str, tuple[type[_Kind], str]] = {
    "Fp8PerBlockOnlineMoEMethod": (BlockFp8Weights, "weight_scale_inv"),
    "Fp8PerTensorOnlineMoEMethod": (PerTensorFp8Weights, "weight_scale"),
    "Fp8PtpcOnlineMoEMethod": (PerChannelFp8Weights, "weight_scale"),
    "Mxfp8OnlineMoEMethod": (Mxfp8Weights, "weight_scale"),
    "Mxfp4OnlineMoEMethod": (Mxfp4Weights, "weight_scale"),
}


def is_asked_by(method: object) -> bool:
    return type(method).__name__ in _KINDS


def quantize(method: object, layer: Experts) -> None:
    """Leave the layer with the parameters that a checkpoint in that format would have filled."""
    (kind, scale), theirs = _KINDS[type(method).__name__], cast(OnlineMethod, method)

    def some_experts(gate_up: Tensor, down: Tensor) -> tuple[Tensor, ...]:
        theirs._zero_padding(layer, gate_up, down)  # noqa: SLF001
        gate_up = parameters.in_our_order(layer, {"gate_up": gate_up})["gate_up"]
        made = kind.quantize(gate_up, down, activation=parameters.activation_of(layer))
        scales = [made.gate_up_scale, made.down_scale]
        if kind is PerChannelFp8Weights:
            scales = [each[..., None] for each in scales]
        first = {"gate_up": made.gate_up, "gate_up_scale": scales[0]}
        return *parameters.in_vllms_order(layer, first).values(), made.down, scales[1]

    names = "w13_weight", f"w13_{scale}", "w2_weight", f"w2_{scale}"
    replace = importlib.import_module("vllm.model_executor.utils").replace_parameter
    for name, tensor in zip(names, theirs.quantize_weights(layer, some_experts), strict=True):
        replace(layer, name, tensor.contiguous())
    theirs.release_requantization_source_weights(layer)
