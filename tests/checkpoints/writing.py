"""Writes one layer as the quantisers do. test_quantizers.py holds the loader to the real ones."""

import json

import torch
from safetensors.torch import save_file

import fi_compat as fc
from fi_compat.weights import format_of, sizes_of

PREFIX = "model.layers.1.mlp."
ALGORITHMS = {
    "block": "fp8_pb_wo",
    "per-tensor": "FP8",
    "per-channel": "FP8_PER_CHANNEL_PER_TOKEN",
    "mxfp8": "MXFP8",
    "nvfp4": "NVFP4",
    "mxfp4": "MXFP4",
}
_STRATEGIES = {
    "block": {"strategy": "block", "block_structure": [128, 128]},
    "per-tensor": {"strategy": "tensor"},
    "per-channel": {"strategy": "channel"},
    "mxfp8": {"strategy": "group", "group_size": 32},
    "nvfp4": {"strategy": "tensor_group", "group_size": 16, "num_bits": 4},
    "mxfp4": {"strategy": "group", "group_size": 32, "num_bits": 4},
}


def config(experts, hidden, inner, **more):
    return {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "mlp_only_layers": [0],
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        **more,
    }


def group(format, targets=("Linear",)):
    dynamic = {"per-tensor": False, "nvfp4": "local"}.get(format, True)
    return {
        "targets": list(targets),
        "weights": {"type": "float", "num_bits": 8, **_STRATEGIES[format]},
        "input_activations": {"dynamic": dynamic},
    }


def quantization(format, writer):
    if writer == "modelopt":
        return {"quant_method": "modelopt", "quant_algo": ALGORITHMS[format]}
    if writer == "compressed-tensors":
        return {"quant_method": writer, "config_groups": {"group_0": group(format)}}
    if format == "block":
        return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    return {"quant_method": "fp8", "activation_scheme": "static"}


def _parts(weights, name, writer):
    """Return a matrix's tensors by suffix, each with the experts first."""
    values, scale = getattr(weights, name), getattr(weights, f"{name}_scale")
    inputs = getattr(weights, "down_input_scale" if name == "down" else "input_scale", None)
    if isinstance(weights, fc.Nvfp4Weights):
        whole = getattr(weights, f"{name}_global_scale")
        if writer == "compressed-tensors":
            reciprocals = {"weight_global_scale": 1 / whole, "input_global_scale": 1 / inputs}
            return {"weight_packed": values, "weight_scale": scale, **reciprocals}
        return {
            "weight": values,
            "weight_scale": scale,
            "weight_scale_2": whole,
            "input_scale": inputs,
        }
    if isinstance(weights, fc.PerChannelFp8Weights) and writer == "compressed-tensors":
        scale = scale[..., None]
    native_block = writer == "native" and isinstance(weights, fc.BlockFp8Weights)
    parts = {"weight": values, "weight_scale_inv" if native_block else "weight_scale": scale}
    return parts if inputs is None else parts | {"input_scale": inputs}


def tensors(gate_up, down, layout):
    """Lay out tensors by suffix. `layout` is separate, fused or transposed."""
    experts, hidden = next(iter(down.values())).shape[:2]
    result = {"gate.weight": torch.linspace(-1, 1, experts * hidden).view(experts, -1).bfloat16()}
    for name, parts in (("gate_up", gate_up), ("down", down)):
        for suffix, tensor in parts.items():
            if layout != "separate":
                key = f"experts.{name}_proj" + ("" if suffix == "weight" else f"_{suffix}")
                result[key] = tensor.mT if layout == "transposed" and tensor.ndim == 3 else tensor
                continue
            for expert, each in enumerate(tensor):
                halves = each.chunk(2) if name == "gate_up" and each.ndim else (each, each)
                for role, half in zip(name.split("_"), halves, strict=False):
                    result[f"experts.{expert}.{role}_proj.{suffix}"] = half.clone()
    return {PREFIX + key: tensor.contiguous() for key, tensor in result.items()}


def quantized(weights, writer, layout="separate"):
    """Return a config and its tensors."""
    stored = tensors(_parts(weights, "gate_up", writer), _parts(weights, "down", writer), layout)
    scheme = quantization(format_of(weights).name, writer)
    return config(*sizes_of(weights), quantization_config=scheme), stored


def floats(gate_up, down, layout="separate"):
    return config(*down.shape), tensors({"weight": gate_up}, {"weight": down}, layout)


def save(folder, settings, stored, shard_of=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    shards = {name: shard_of(name) if shard_of else "model.safetensors" for name in stored}
    for shard in set(shards.values()):
        save_file({name: stored[name] for name in stored if shards[name] == shard}, folder / shard)
    if shard_of:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder
