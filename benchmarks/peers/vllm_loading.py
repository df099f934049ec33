"""Makes a vLLM layer that holds the same weights as ours."""

import torch

import fi_compat as fc
from benchmarks import workload

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


def _compressed_tensors(weights, inputs):
    group = {"targets": ["Linear"], "weights": _FP8 | weights, "input_activations": _FP8 | inputs}
    return "compressed-tensors", {"format": "float-quantized", "config_groups": {"experts": group}}


_QUANTIZATIONS = {
    "per-tensor": _compressed_tensors({"strategy": "tensor"}, {"strategy": "tensor"}),
    "per-channel": _compressed_tensors(
        {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
    ),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": (
        "modelopt_fp4",
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    ),
}
_ACTIVATIONS = {
    fc.SwiGLU(): {},
    workload.CLAMPED: {"swiglu_limit": workload.CLAMPED.limit},
    workload.GPT_OSS: {"activation": "swigluoai", "has_bias": True},
    fc.ReLU2(): {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
}


def loaded(shape, weights, name):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    is_gpt_oss = shape.activation == workload.GPT_OSS
    method, config = ("gpt_oss_mxfp4", {}) if is_gpt_oss else _QUANTIZATIONS[shape.format]
    quantization = get_quantization_config(method).from_config({"quant_method": method} | config)
    with set_default_torch_dtype(torch.bfloat16):
        runner = FusedMoEFactory(
            *(shape.experts, shape.top_k, shape.hidden, shape.inner),
            params_dtype=torch.bfloat16,
            router_logits_dtype=torch.float32,
            renormalize=True,
            quant_config=quantization,
            prefix=f"{name}.experts",
            **_ACTIVATIONS[shape.activation],
        )
    layer = runner.routed_experts
    for parameter_name, parameter in layer.named_parameters():
        if (source := _source(weights, parameter_name)) is not None:
            is_gated = parameter_name.startswith("w13") and shape.activation.gated
            _copy(parameter.data, source, is_gated, is_gpt_oss)
    with torch.device("cpu"), set_default_torch_dtype(torch.bfloat16):
        layer.quant_method.process_weights_after_loading(layer)
    return runner


def _source(weights, parameter_name):
    prefix, _, suffix = parameter_name.partition("_")
    if suffix == "input_scale":
        return torch.tensor(workload.INPUT_SCALES[prefix == "w2"])
    ours = {"weight": "", "weight_scale": "_scale", "weight_scale_2": "_global_scale"}
    ours["bias"] = "_bias"
    matrix = {"w13": "gate_up", "w2": "down"}.get(prefix)
    return getattr(weights, matrix + ours[suffix]) if matrix and suffix in ours else None


def _copy(target, source, is_gated, rows_alternate):
    """vLLM may have padded the rows of each half, and their length, with zeros."""
    if source.ndim <= 1:  # One number for a whole matrix.
        target.copy_(source.reshape(-1, *[1] * (target.ndim - 1)))
        return
    if source.itemsize == 1:
        target, source = target.view(torch.uint8), source.view(torch.uint8)
    target, source = (each if each.ndim == 3 else each[..., None] for each in (target, source))
    target.zero_()
    halves = source.chunk(1 + is_gated, 1)
    places = (target[:, 0::2], target[:, 1::2]) if rows_alternate else target.chunk(2, 1)
    for place, half in zip(places if is_gated else [target], halves, strict=True):
        place[:, : half.shape[1], : half.shape[2]] = half
