"""Reads a deployment out of SGLang's options, and sets those that avoid FlashInfer."""

import importlib
import os
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import cast

from fi_compat.engines import sglang as table
from fi_compat.engines.decision import Decision
from fi_compat.engines.deployment import Deployment, layers_of
from fi_compat.engines.sglang_defaults import default_of
from fi_compat.integrations.sglang.protocols import ModelConfig, ServerArgs

# The options that the table reads, each with the value that it has if the user gives none.
_UNSET: dict[str, object] = {
    **dict.fromkeys(table.ATTENTION_OPTIONS),
    **dict.fromkeys(("--linear-attn-prefill-backend", "--linear-attn-decode-backend")),
    **dict.fromkeys(("--sampling-backend", "--flashinfer-allreduce-fusion-backend")),
    **dict.fromkeys(("--moe-runner-backend", "--bf16-gemm-backend", "--fp8-gemm-backend"), "auto"),
    **dict.fromkeys(("--disable-flashinfer-autotune", "--enable-deterministic-inference"), False),
    "--dsa-topk-backend": "sgl-kernel",
    "--dsv4-attn-backend": "auto",
    "--flashinfer-mxfp4-moe-precision": "default",
    "--linear-attn-backend": "triton",
    "--mamba-ssm-dtype": None,
}
_FORMATS: dict[str | None, str] = {
    None: "bf16",
    "fp8": "per-tensor",
    "modelopt": "per-tensor",
    "modelopt_fp8": "per-tensor",
    "modelopt_fp4": "nvfp4",
    "mxfp4": "mxfp4",
    "mxfp8": "mxfp8",
}

AVOIDED_BY: dict[Decision, Mapping[str, object]] = {
    **{each: {"attention_backend": "triton"} for each in table.ATTENTION},
    table.ALL_REDUCE_FUSION: {"flashinfer_allreduce_fusion_backend": None},
    table.BF16_LINEAR: {"bf16_gemm_backend": "torch"},
    table.BF16_MOE: {"moe_runner_backend": "triton"},
    table.CUTLASS_MXFP4_MOE: {"moe_runner_backend": "marlin"},
    table.CUTLASS_MXFP4_MOE_ON_HOPPER: {"moe_runner_backend": "marlin"},
    table.FP8_LINEAR: {"fp8_gemm_runner_backend": "triton"},
    table.GDN_DECODE: {"linear_attn_decode_backend": "triton"},
    table.GDN_PREFILL: {"linear_attn_prefill_backend": "triton"},
    table.MXFP4_INPUT: {"flashinfer_mxfp4_moe_precision": "bf16"},
    table.MXFP8_LINEAR: {"fp8_gemm_runner_backend": "deep_gemm"},
    table.MXFP8_MOE: {"moe_runner_backend": "deep_gemm"},
    table.SAMPLER: {"sampling_backend": "pytorch"},
}


def _resolution() -> ModuleType:
    return importlib.import_module("sglang.srt.arg_groups.model_override_base")


def deployment_of(arguments: ServerArgs) -> Deployment:
    so_far: ServerArgs = _resolution().resolving_view(arguments)
    model: ModelConfig = _resolution().model_config_of(arguments)
    platform = importlib.import_module("sglang.srt.runtime_context").get_platform()
    text = model.hf_text_config.to_dict()
    state = os.environ.get("SGLANG_MAMBA_SSM_DTYPE") or text.get("mamba_ssm_dtype") or "float32"
    defaults = {
        default_of("--attention-backend"): _attention(arguments, so_far, model),
        default_of("--mamba-ssm-dtype"): str(state),
    }
    major, minor = platform.device_capability if platform.is_cuda else (0, 0)
    return Deployment(
        layers_of(text),
        _format_of(model),
        (major, minor) if major and so_far.device == "cuda" else None,
        so_far.tp_size,
        so_far.ep_size > 1,
        {**os.environ, **dict(_settings(arguments, so_far)), **defaults},
        next(iter(model.hf_config.architectures or ()), ""),
    )


def _settings(arguments: ServerArgs, so_far: ServerArgs) -> Iterator[tuple[str, str]]:
    """A value that the user gave counts as theirs only if SGLang has not overruled it."""
    for option, unset in _UNSET.items():
        field = option[2:].replace("-", "_").replace("fp8_gemm", "fp8_gemm_runner")
        given, taken = getattr(arguments, field, unset), getattr(so_far, field, unset)
        is_named = given == taken != unset
        yield option if is_named else default_of(option), str(taken or "")


def _attention(arguments: ServerArgs, so_far: ServerArgs, model: ModelConfig) -> str:
    """Unless the model has a backend of its own, SGLang has yet to choose."""
    if so_far.prefill_attention_backend and so_far.decode_attention_backend:
        return ""
    choose, is_latent = _resolution().get_default_attn_backend, _resolution().use_mla_backend
    return so_far.attention_backend or str(choose(arguments, is_latent(arguments), model))


def _format_of(model: ModelConfig) -> str | None:
    """By SGLang's reading of the checkpoint, which includes quantisation at load."""
    if getattr(model, "is_fp4_experts", False):
        return "mxfp4"
    scheme = cast(Mapping[str, object], model.hf_config.to_dict().get("quantization_config") or {})
    has_blocks = model.quantization == "fp8" and scheme.get("weight_block_size")
    return "block" if has_blocks else _FORMATS.get(model.quantization)


def avoid(decision: Decision, arguments: ServerArgs) -> None:
    values = AVOIDED_BY.get(decision)
    if decision is table.TRTLLM_ATTENTION and _has_fa4_next(arguments):
        values = {"attention_backend": "fa4"}
    if values:
        overrides = importlib.import_module("sglang.srt.arg_groups.overrides")
        overrides.declare_resolution(arguments, "fi_compat", **values)


def attention_of(arguments: ServerArgs) -> str:
    return str(_resolution().resolving_view(arguments).attention_backend)


def _has_fa4_next(arguments: ServerArgs) -> bool:
    """Models that choose a backend for themselves, such as Llama 4, go on to Triton's."""
    resolution = _resolution()
    has_own = resolution.resolving_view(arguments).attention_backend is not None
    return not has_own and resolution.fa4_sm100_serves_head_dims(
        resolution.model_config_of(arguments)
    )
