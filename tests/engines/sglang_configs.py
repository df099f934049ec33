"""Small models of the families whose way through SGLang is traced. They have no weights."""

import functools
import json

from fi_compat import probe
from fi_compat.engines import engine, source
from fi_compat.engines.api import SourceApi
from fi_compat.engines.deployment import Deployment, layers_of
from fi_compat.engines.judging import Judge
from tests.engines import models, wheels
from tests.engines.claimed_gpu import GPUS
from tests.rig.releases import release

_BLOCK = {
    **{"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "ignored_layers": ["self_attn", "linear_attn", "shared_expert", "shared_experts"],
}
_SCHEMES = {
    "bf16": None,
    "block": _BLOCK,
    "mxfp4": _BLOCK | {"scale_fmt": "ue8m0"},  # DeepSeek-V4's experts, beside FP8 linear layers.
    "mxfp8": _BLOCK | {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
    "per-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
}
_QWEN3, _QWEN3_NEXT, _LLAMA4 = (
    models.config_of(models.MODELS[name]) for name in ("qwen3", "qwen3-next", "llama4")
)
_LATENT = {
    **models.config_of(models.MODELS["deepseek"]),
    **{"kv_lora_rank": 512, "q_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    **{"v_head_dim": 128, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    **{"n_routed_experts": 32, "moe_layer_freq": 1},
}


def _deepseek(version, **sizes):
    names = {"model_type": f"deepseek_v{version}"}
    return _LATENT | names | {"architectures": [f"DeepseekV{version}ForCausalLM"]} | sizes


_V4 = _deepseek(4, head_dim=512, qk_nope_head_dim=448, sliding_window=128, compress_ratios=[0, 0])
_V4 |= {"index_head_dim": 128, "index_n_heads": 4, "index_topk": 512}
CONFIGS = {
    "qwen3": (_QWEN3, "block"),
    "qwen3-bf16": (_QWEN3 | {"num_experts": 16}, "bf16"),
    "qwen3-mxfp8": (_QWEN3 | {"num_experts": 16}, "mxfp8"),
    "qwen3-next": (_QWEN3_NEXT | {"num_experts": 16}, "block"),
    "deepseek-v2": (_deepseek(2), "block"),
    "deepseek-v3": (_deepseek(3), "block"),
    "deepseek-v4": (_V4, "mxfp4"),
    "llama4": (_LLAMA4, "per-tensor"),
}


def write(name, folder):
    config, format = CONFIGS[name]
    scheme = {"quantization_config": _SCHEMES[format]} if _SCHEMES[format] else {}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | scheme))


def deployment(name, gpu, ranks=1, settings=None):
    """As the command line knows it, with no word from SGLang."""
    config, format = CONFIGS[name]
    capability, (architecture,) = GPUS[gpu].capability, config["architectures"]
    return Deployment(
        layers_of(config), format, capability, ranks, False, settings or {}, architecture
    )


@functools.cache
def judge(pinned, version):
    (sglang,) = engine.at(wheels.python_of(pinned))
    return Judge(
        sglang, SourceApi(source.at("flashinfer", release(version))), probe(release(version))
    )
