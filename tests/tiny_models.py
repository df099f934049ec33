"""Small models with random weights, built and saved by transformers itself."""

import torch
import transformers

from tests import oracle, problems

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


def config(model_type, **changes):
    settings = _COMMON | SETTINGS[model_type] | changes
    given = {key: value for key, value in settings.items() if value is not None}
    return transformers.AutoConfig.for_model(model_type, **given)


def build(model_type, **changes):
    """In bf16, with weights large enough that the experts and their routing decide the output."""
    described = config(model_type, **changes)
    causal = type(described) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return randomized(auto.from_config(described, dtype=torch.bfloat16))


def randomized(model):
    random = problems.generator(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.randn(tensor.shape, generator=random) / 4)
        elif ".experts." in name or name.endswith((".gate.weight", ".router.weight")):
            tensor.copy_(torch.randn(tensor.shape, generator=random) / 16)
    return model.eval()


def blocks(model):
    """The MoE blocks, by layer."""
    found = ((name, each) for name, each in model.named_modules() if hasattr(each, "experts"))
    return {int(name.split(".")[-2]): block for name, block in found}


@torch.no_grad()
def routed_output(block, x):
    """What transformers' own block gives in fp32, with any shared expert silenced."""
    for name, parameter in block.float().named_parameters():
        if "shared" in name:
            parameter.zero_()
    result = block(x.float()[None])
    return (result[0] if isinstance(result, tuple) else result).view(x.shape)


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
