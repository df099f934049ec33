"""What SGLang would choose for a deployment, on a build that has everything.

SGLang settles nearly all of it in options. The plug-in sees what SGLang has chosen for each, and
gives that among the settings, under `default_of(option)`. Otherwise the choice is predicted.
"""

import re
from collections.abc import Callable

from fi_compat.engines.deployment import Deployment
from fi_compat.engines.source import Source

TRTLLM_RUNNERS = "flashinfer_trtllm", "flashinfer_trtllm_routed"
TRUE = "1", "true", "yes", "y"

Test = Callable[[Deployment, Source], bool]


def default_of(option: str) -> str:
    return f"default of {option}"


def _value(d: Deployment, option: str, predicted: str) -> str:
    return d.settings.get(option) or d.settings.get(default_of(option), predicted)


def is_set(d: Deployment, name: str) -> bool:
    return d.settings.get(name, "").lower() in TRUE


def never(d: Deployment, sglang: Source) -> bool:
    return False


def attention(d: Deployment) -> str:
    if "DeepSeek-V4" in d.layers:
        predicted = "dsv4"
    elif "sparse MLA" in d.layers:
        predicted = "dsa"
    elif d.major in (0, 9):
        predicted = "fa3"
    elif "MLA" in d.layers:
        on_a_b200 = "flashinfer" if d.architecture.startswith("DeepseekV2") else "trtllm_mla"
        predicted = on_a_b200 if d.major == 10 else "triton"
    elif d.major == 10:  # With its cache of prefixes, a hybrid model gets Triton's.
        predicted = "triton" if "GDN" in d.layers else "trtllm_mha"
    else:
        predicted = "triton" if d.architecture.startswith("Llama4") else "flashinfer"
    return _value(d, "--attention-backend", predicted)


def moe_runner(d: Deployment) -> str:
    is_v4 = "DeepSeek-V4" in d.layers
    if d.format == "mxfp4" and d.major in ((9, 10, 12) if is_v4 else (10, 12)):
        predicted = "flashinfer_mxfp4"
    elif d.major != 10 or d.format in (None, "per-channel") or d.architecture.startswith("Llama4"):
        predicted = "auto"
    else:
        predicted = "auto" if is_v4 and d.format != "nvfp4" else "flashinfer_trtllm"
    runner = _value(d, "--moe-runner-backend", predicted)
    # SGLang settles this one in a later step than the others, for any model.
    return "flashinfer_trtllm" if (runner, d.format) == ("auto", "mxfp8") else runner


def on_trtllm(format: str) -> Test:
    runners = ("flashinfer_mxfp4",) if format == "mxfp4" else TRTLLM_RUNNERS
    return lambda d, sglang: (d.major, d.format) == (10, format) and moe_runner(d) in runners


def takes_gdn_prefill(d: Deployment, sglang: Source) -> bool:
    others = "--linear-attn-prefill-backend", "--linear-attn-backend"
    state = _value(d, "--mamba-ssm-dtype", "float32")
    is_free = not any(map(d.settings.get, others))
    return is_free and (d.major, state) in ((9, "float32"), (10, "bfloat16"))


def takes_gdn_decode(d: Deployment, sglang: Source) -> bool:
    is_free = not d.settings.get("--linear-attn-decode-backend")
    return is_free and d.major == 10 and d.settings.get("--mamba-ssm-dtype") == "bfloat16"


def fuses_all_reduce(d: Deployment, sglang: Source) -> bool:
    listed = re.search(r"_FUSION_ARCHS = [^}]*", sglang.text("srt/arg_groups/overrides.py") or "")
    is_listed = f'"{d.architecture}"' in listed[0] if listed and d.architecture else True
    predicted = "auto" if is_listed and d.format and d.major == 10 and d.tensor_ranks > 1 else ""
    return bool(_value(d, "--flashinfer-allreduce-fusion-backend", predicted))


def tunes(d: Deployment, sglang: Source) -> bool:
    has_tactics = d.major == 10 or d.format == "per-tensor" or "flashinfer" in moe_runner(d)
    return d.major >= 9 and has_tactics and not is_set(d, "--disable-flashinfer-autotune")


def quantizes_mxfp4_input(d: Deployment, sglang: Source) -> bool:
    precision = d.settings.get("--flashinfer-mxfp4-moe-precision")
    return on_trtllm("mxfp4")(d, sglang) and precision != "bf16"


def takes_bf16_gemm(d: Deployment, sglang: Source) -> bool:
    is_free = not d.settings.get("--bf16-gemm-backend")
    return is_free and d.major == 10 and not is_set(d, "--enable-deterministic-inference")


def fp8_gemm(d: Deployment) -> str:
    return _value(d, "--fp8-gemm-backend", "auto")


def takes_block_gemm(d: Deployment, sglang: Source) -> bool:
    has_deep_gemm = d.settings.get("SGLANG_ENABLE_JIT_DEEPGEMM", "1").lower() in TRUE
    return fp8_gemm(d) == "auto" and not has_deep_gemm and (d.major, d.format) == (10, "block")


def takes_sampler(d: Deployment, sglang: Source) -> bool:
    return d.major > 0 and _value(d, "--sampling-backend", "flashinfer") == "flashinfer"
