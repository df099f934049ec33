"""One layer's experts as each quantiser writes them, with the config that says so."""

import copy
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Writer:
    format: str
    config: dict
    renamed: dict = field(default_factory=dict)
    """This quantiser's name for a tensor, by ModelOpt's. None leaves the tensor out."""

    def tensors(self, stored):
        for expert in range(len(stored.tensors[0])):
            for matrix, tensors in _matrices(stored, expert):
                for usual, tensor in tensors.items():
                    if name := self.renamed.get(usual, usual):
                        value = 1 / tensor if "global" in name else tensor
                        yield f"{expert}.{matrix}_proj.{name}", value.clone()


def vllm_config_of(config):
    """vLLM's object for a checkpoint's `quantization_config`."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    method = config["quant_method"]
    if method == "modelopt":
        method += {"FP8": "", "MXFP8": "_mxfp8"}.get(config["quant_algo"], "_fp4")
    return get_quantization_config(method).from_config(copy.deepcopy(config))


def _matrices(stored, expert):
    gate_up, gate_up_scale, down, down_scale, *global_scales = (t[expert] for t in stored.tensors)
    first, second = [gate_up, gate_up_scale], [down, down_scale]
    if global_scales:
        first, second = [*first, global_scales[0]], [*second, global_scales[1]]
    names = ("gate", "up") if stored.activation.gated else ("up",)
    for place, matrix in enumerate((*names, "down")):
        if matrix == "down":
            parts = second
        else:
            parts = [t if t.numel() == 1 else t.chunk(len(names))[place] for t in first]
        tensors = dict(zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=False))
        if stored.format == "per-channel":
            tensors["weight_scale"] = tensors["weight_scale"][:, None]
        if static := stored.static:
            given = (
                static["down_input_scale"][expert] if matrix == "down" else static["input_scale"]
            )
            tensors["input_scale"] = given
        is_tiled = stored.format == "block"
        yield (
            matrix,
            {
                name: t.squeeze() if t.numel() == 1 and not is_tiled else t
                for name, t in tensors.items()
            },
        )


class _GptOss(Writer):
    """All experts in one tensor, with gate and up rows in turn."""

    def tensors(self, stored):
        first = [
            torch.stack(each.chunk(2, 1), 2).flatten(1, 2)
            for each in (*stored.tensors[:2], stored.biases[0])
        ]
        second = *stored.tensors[2:], stored.biases[1]
        for name, (values, scales, bias) in (("gate_up_proj", first), ("down_proj", second)):
            yield f"{name}_blocks", values.unflatten(2, (-1, 16))
            yield f"{name}_scales", scales
            yield f"{name}_bias", bias.bfloat16()


def _compressed(format, stored_as, bits, weights, inputs, **renamed):
    numbers = {"num_bits": bits, "type": "float", "symmetric": True}
    group = {"targets": ["Linear"], "weights": numbers | weights}
    group["input_activations"] = inputs and numbers | inputs
    config = {"quant_method": "compressed-tensors", "format": stored_as}
    return Writer(format, config | {"config_groups": {"experts": group}}, renamed)


def _modelopt(format, algorithm, **renamed):
    sizes = {"group_size": 16} if format == "nvfp4" else {}
    return Writer(format, {"quant_method": "modelopt", "quant_algo": algorithm, **sizes}, renamed)


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_BY_16 = {"strategy": "tensor_group", "group_size": 16}
_BY_32 = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_DYNAMIC = {"dynamic": True}
_NVFP4_NAMES = {"weight": "weight_packed", "weight_scale_2": "weight_global_scale"}

GPT_OSS = _GptOss("mxfp4", {"quant_method": "mxfp4"})
USUAL = {
    "block": Writer(
        "block", _FP8 | {"weight_block_size": [128, 128]}, {"weight_scale": "weight_scale_inv"}
    ),
    "per-tensor": Writer("per-tensor", _FP8),
    "static": Writer("static", _FP8 | {"activation_scheme": "static"}),
    "mxfp8": _modelopt("mxfp8", "MXFP8"),
    "nvfp4": _modelopt("nvfp4", "NVFP4"),
    "mxfp4": Writer("mxfp4", {"quant_method": "mxfp4"}),
}
WRITERS = USUAL | {
    "ModelOpt static": _modelopt("static", "FP8"),
    "ModelOpt weight-only": _modelopt("nvfp4", "W4A16_NVFP4", input_scale=None),
    "compressed block": _compressed(
        *("block", "float-quantized", 8),
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128, **_DYNAMIC},
    ),
    "compressed static": _compressed(
        "static", "float-quantized", 8, {"strategy": "tensor"}, {"strategy": "tensor"}
    ),
    "compressed per-channel": _compressed(
        *("per-channel", "float-quantized", 8),
        {"strategy": "channel"},
        {"strategy": "token", **_DYNAMIC},
    ),
    "compressed mxfp8": _compressed("mxfp8", "mxfp8-quantized", 8, _BY_32, _BY_32 | _DYNAMIC),
    "compressed mxfp4": _compressed(
        "mxfp4", "mxfp4-pack-quantized", 4, _BY_32, _BY_32 | _DYNAMIC, weight="weight_packed"
    ),
    "compressed nvfp4": _compressed(
        *("nvfp4", "nvfp4-pack-quantized", 4, _BY_16, _BY_16 | {"dynamic": "local"}),
        **_NVFP4_NAMES,
        input_scale="input_global_scale",
    ),
    "compressed weight-only": _compressed(
        "nvfp4", "nvfp4-pack-quantized", 4, _BY_16, None, **_NVFP4_NAMES, input_scale=None
    ),
}
