"""Small models with random weights, built and saved by transformers itself."""

import dataclasses
import functools
import importlib
import re

import pytest
import torch
import transformers
from packaging.version import Version

from tests.support import oracle, problems

HIDDEN, INNER, EXPERTS = 256, 128, 8
_COMMON = {
    "hidden_size": HIDDEN,
    "intermediate_size": 32,
    "moe_intermediate_size": INNER,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN = {"num_experts": EXPERTS, "head_dim": 16, "shared_expert_intermediate_size": 32}
_NEXT = _QWEN | {
    "layer_types": ["full_attention"] * 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
_MIXTRAL = {"num_local_experts": EXPERTS, "intermediate_size": INNER, "moe_intermediate_size": None}
_DEEPSEEK = {
    "n_routed_experts": EXPERTS,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
}
SETTINGS = {
    "qwen2_moe": _QWEN,
    "qwen3_moe": _QWEN | {"norm_topk_prob": True},
    "qwen3_next": _NEXT,
    "qwen3_5_moe_text": _NEXT,
    "qwen3_vl_moe_text": _QWEN | {"decoder_sparse_step": 2},
    "deepseek_v2": _DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | {"index_n_heads": 1},
    "glm4_moe": _DEEPSEEK | {"norm_topk_prob": False},
    "glm4_moe_lite": _DEEPSEEK,
    "glm4v_moe_text": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK | {"index_n_heads": 1},
    "llama4_text": _MIXTRAL
    | {"num_experts_per_tok": 1, "intermediate_size_mlp": 32, "interleave_moe_layer_step": 2},
    "mixtral": _MIXTRAL,
    "minimax": _MIXTRAL,
    "minimax_m2": _MIXTRAL,
    "granitemoe": _MIXTRAL,
    "granitemoeshared": _MIXTRAL,
    "granitemoehybrid": _MIXTRAL | {"layer_types": ["attention"] * 2},
}

# The other families take whichever of these their config class has. No value is a usual default.
_ANY = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"), 3),
    **dict.fromkeys(("routed_scaling_factor", "route_scale", "router_scaling_factor"), 1.75),
    **dict.fromkeys(("moe_routed_scaling_factor", "moe_router_scaling_factor"), 1.75),
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers", "n_shared_experts"), 1),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "o_lora_rank", "head_dim"), 16),
    **dict.fromkeys(("shared_intermediate_size", "dense_intermediate_size"), 32),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "mlp_only_intermediate_size"), 32),
    **dict.fromkeys(("index_n_heads", "linear_num_heads", "o_groups", "mamba_num_heads"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "moe_num_experts": EXPERTS,
    "n_group": 4,
    "topk_group": 2,
    "swiglu_limit": 1.25,
    "swiglu_alpha": 2.5,
    "mlp_layer_types": ["dense", "sparse"],
    "mlp_only_layers": [0],
    "vocab_size_per_layer_input": 32,
    "enable_moe_block": True,
}
_NO_GROUPS = {"n_group": 1, "topk_group": 1}
_V2 = {"topk_method": "group_limited_greedy"}
_AS_THEY_ARE = """
    afmoe aria_text axk1 axk2 bailing_hybrid beam cohere2_moe dots1 dots3_note_text
    diffusion_gemma_text ernie4_5_moe exaone_moe flex_olmo flint gemma4_text glm5_next_text
    gpt_oss granitemoe_swa hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl_text jamba kimi_linear kolibri1
    laguna lara_mini mellum mimo_v2_flash minicpm5_moe minimax_m3_vl_text olmoe
    openai_privacy_filter param2moe qwen4_exp_text qwen4_moe_text sarvam_mla sarvam_moe
    solar_open step3p5
"""
OTHERS = {
    **{name: {} for name in _AS_THEY_ARE.split()},
    "dbrx": {
        "d_model": HIDDEN,
        "n_heads": 2,
        "n_layers": 2,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": INNER, "moe_num_experts": EXPERTS, "moe_top_k": 3},
    },
    "deepseek_ocr2_text": _V2,
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["full_attention"] * 2},
    "mistral4": _NO_GROUPS,
    "mistral_large4_text": _NO_GROUPS,
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"]},
    "unlimited_ocr_text": _V2,
}
# No auto class builds these.
_INNER_MODELS = {
    "deepseek_ocr2_text": "DeepseekOcr2TextModel",
    "diffusion_gemma_text": "DiffusionGemmaEncoderTextModel",
    "step3p5": "Step3p7TextModel",
    "unlimited_ocr_text": "UnlimitedOcrTextModel",
}


def _settings(model_type):
    if model_type in SETTINGS:
        return _COMMON | SETTINGS[model_type]
    fields = {each.name for each in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
    known = {key: value for key, value in (_COMMON | _ANY).items() if key in fields}
    if "moe_intermediate_size" not in fields and "intermediate_size" in fields:
        known["intermediate_size"] = INNER
    return known | OTHERS[model_type]


def require(model_type):
    """Skip a family that an older transformers lacks. The pinned one must have them all."""
    is_older = Version(transformers.__version__) < Version("5.27.1")
    if is_older and model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is older than the family")


def config(model_type, **changes):
    require(model_type)
    settings = _settings(model_type) | changes
    given = {key: value for key, value in settings.items() if value is not None}
    return transformers.AutoConfig.for_model(model_type, **given)


def build(model_type, **changes):
    """In bf16, with weights large enough that the experts and their routing decide the output."""
    described = config(model_type, **changes)
    causal = type(described) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if causal or type(described) in transformers.MODEL_MAPPING:
            return randomized(auto.from_config(described, dtype=torch.bfloat16))
        kind = getattr(_modeling(described), _INNER_MODELS[model_type])
        return randomized(kind(described).bfloat16())


def _modeling(described):
    return importlib.import_module(
        type(described).__module__.replace("configuration_", "modeling_")
    )


def randomized(model):
    random = problems.generator(0)
    for name, tensor in model.state_dict().items():
        noise = functools.partial(torch.randn, tensor.shape, generator=random)
        if name.endswith(("e_score_correction_bias", "expert_bias", "router.bias", "_proj_bias")):
            tensor.copy_(noise() / 4)
        elif name.endswith(("router.scale", "router.per_expert_scale")):
            tensor.copy_((noise() / 4).exp() * (HIDDEN**0.5 if len(tensor) == HIDDEN else 1))
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS, generator=random).argsort()[:, :3])
        elif re.search(r"\.experts\.|\.(gate|router)(\.\w+)?\.weight$|latent_proj", name):
            tensor.copy_(noise() / 16)
    return model.eval()


def blocks(model):
    """The MoE blocks, by layer."""
    found = ((name, each) for name, each in model.named_modules() if hasattr(each, "experts"))
    return {int(re.findall(r"\d+", name)[-1]): block for name, block in found}


@torch.no_grad()
def routed_output(block, x, *more):
    """What transformers' own block gives in fp32, with any shared expert silenced."""
    for name, parameter in block.float().named_parameters():
        if "shared" in name:
            parameter.zero_()
    if hasattr(block, "self_attn"):  # Gemma has no block. Its layer calls these two.
        _, weights, ids = block.router(x.float())
        return block.experts(x.float(), ids, weights)
    if hasattr(block, "post_mlp_layernorm"):  # It follows the sum with the shared expert.
        block.post_mlp_layernorm = torch.nn.Identity()
    result = block(x.float()[None], *more)
    return (result[0] if isinstance(result, tuple) else result).view(x.shape)


def overwrite(experts, gate_up, down):
    """Put matrices of [experts, outputs, inputs] into a module, however that holds them."""
    if hasattr(experts, "mlp"):  # DBRX.
        for name, matrices in zip(("w1", "v1", "w2"), (*gate_up.chunk(2, 1), down.mT), strict=True):
            getattr(experts.mlp, name).data = matrices.flatten(0, 1)
        return
    if type(experts).__name__.startswith("GptOss"):
        gate_up = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)
    first, second = (each for each in experts.parameters() if each.ndim == 3)
    is_turned = (first.shape, second.shape) != (gate_up.shape, down.shape)
    first.data, second.data = (gate_up.mT, down.mT) if is_turned else (gate_up, down)


def to_fp8(model, **settings):
    """Give a model the experts that transformers makes for FP8 checkpoints on a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize, replace_with_fp8_linear
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    scheme = transformers.FineGrainedFP8Config(modules_to_not_convert=linear, **settings)
    floats = {name: each for name, each in model.state_dict().items() if ".experts." in name}
    replace_with_fp8_linear(model, linear, scheme)
    operation = Fp8Quantize(FineGrainedFP8HfQuantizer(scheme))
    for name, matrices in floats.items():
        for key, tensor in operation.convert({name: [matrices]}).items():
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(tensor, False))
    for block in blocks(model).values():
        assert block.experts.down_proj.dtype == oracle.FP8
        for name, tensor in list(block.experts.named_parameters()):
            if tensor.is_meta:  # Static activation scales.
                setattr(block.experts, name, torch.nn.Parameter(torch.ones(tensor.shape), False))
    model.config.quantization_config = scheme
    return model.eval()
