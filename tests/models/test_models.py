import json
import re
from dataclasses import replace

import pytest
import torch

import fi_compat as fc
from fi_compat import models, plan, routers
from fi_compat.models import families
from fi_compat.spec import gpus
from tests.checkpoints import writing

QWEN = writing.config(128, 2048, 768, num_experts_per_tok=8, intermediate_size=6144)
KIMI = {
    "model_type": "kimi_k2",
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.827,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "quantization_config": writing.quantization("block", "native"),
}


def quantized(method, **settings):
    return QWEN | {"quantization_config": {"quant_method": method, **settings}}


def grouped(*groups):
    return quantized("compressed-tensors", config_groups=dict(zip("ab", groups, strict=False)))


def test_a_config_gives_what_the_built_in_name_does(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(KIMI))
    for path in str(tmp_path), str(tmp_path / "config.json"):
        assert models.resolve(path) == {path: models.resolve("Kimi-K2")["kimi-k2"]}
    described = fc.describe_model({"model_type": "kimi_k25", "text_config": KIMI})
    assert (described.moe_layers, described.top_k, described.format) == ((1, 2, 3), 8, "block")
    router = described.router(torch.zeros(384))
    assert routers.describe(router)[0] == models.named("kimi-k2").routing
    with pytest.raises(fc.FiCompatError, match="pass the layer's e_score_correction_bias"):
        described.router()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them(encoding, tmp_path):
    turned = dict(reversed(KIMI.items())) | {"note": "d\xe9j\xe0 vu", "hidden_size": 7168.0}
    text = json.dumps(turned, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert fc.describe_model(tmp_path) == fc.describe_model(KIMI)


@pytest.mark.parametrize(
    ("config", "format", "static"),
    [
        (quantized("fp8", activation_scheme="dynamic"), "per-tensor", False),
        (quantized("mxfp8"), "mxfp8", False),
        (quantized("mxfp4"), "mxfp4", False),
        (quantized("fp8", expert_dtype="fp4", weight_block_size=[128, 128]), "mxfp4", False),
        (quantized("modelopt", quant_algo="W4A16_MXFP4"), "mxfp4", False),
        (quantized("modelopt", quant_algo="W4A8_MXFP4_FP8"), "mxfp4", False),
        (quantized("modelopt", quant_algo="W4A16_NVFP4"), "nvfp4", False),
        (quantized("modelopt", quant_algo="NVFP4", config_groups={}), "nvfp4", True),
        (
            quantized(
                "modelopt",
                quant_algo="MIXED_PRECISION",
                quantized_layers={
                    "model.layers.1.mlp.experts": {"quant_algo": "NVFP4"},
                    "model.layers.1.mlp.shared_experts.up_proj": {"quant_algo": "FP8"},
                },
            ),
            "nvfp4",
            True,
        ),
        (
            grouped(writing.group("block"), writing.group("nvfp4", ["re:.*experts.*"])),
            "nvfp4",
            True,
        ),
        (grouped(writing.group("block"), writing.group("nvfp4", ["re:.*q_proj"])), "block", False),
    ],
)
def test_the_experts_format(config, format, static):
    expected = replace(fc.describe_model(QWEN), format=format, static_scales=static)
    assert fc.describe_model(config) == expected


INT4 = {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama", "hidden_size": 64}, "num_experts is missing; so are"),
        ({"text_config": QWEN | {"num_experts": 0}}, "text_config.num_experts is 0; a dense model"),
        (QWEN | {"num_local_experts": 64}, "num_experts is 128; num_local_experts is 64"),
        (QWEN | {"model_type": "phimoe"}, 'model_type is "phimoe"; the routing is SparseMixer'),
        (QWEN | {"model_type": "new_moe"}, 'model_type is "new_moe"; its routing is not known'),
        (QWEN | {"moe_router_logit_softcapping": 30}, "moe_router_logit_softcapping is 30"),
        (QWEN | {"route_scale": 2}, "route_scale is 2"),
        (QWEN | {"moe_latent_size": 512}, "moe_latent_size is 512"),
        (KIMI | {"expert_swiglu_limit_list": [0, 7]}, "whether kimi_k2 applies such limits"),
        (QWEN | {"norm_topk_prob": None}, "norm_topk_prob is missing"),
        (QWEN | {"norm_topk_prob": "false"}, 'norm_topk_prob is "false"; expected true or false'),
        (QWEN | {"moe_intermediate_size": None}, "moe_intermediate_size is missing"),
        (QWEN | {"scoring_func": "sigmoid"}, 'scoring_func is "sigmoid"'),
        (QWEN | {"routed_scaling_factor": 2.5}, "routed_scaling_factor is 2.5"),
        (QWEN | {"n_group": 8, "topk_group": 4}, "n_group is 8"),
        (QWEN | {"num_experts_per_tok": 129}, "num_experts_per_tok is 129"),
        (QWEN | {"model_type": "llama4_text", "norm_topk_prob": None}, "num_experts_per_tok is 8"),
        (QWEN | {"model_type": "qwen3_vl_moe", "norm_topk_prob": False}, "norm_topk_prob is false"),
        (QWEN | {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        (QWEN | {"swiglu_limit": 7}, "swiglu_limit is 7"),
        (KIMI | {"topk_method": "greedy"}, 'topk_method is "greedy"'),
        (KIMI | {"n_group": 5}, "n_group is 5; expected a divisor"),
        (KIMI | {"topk_group": 2}, "topk_group is 2"),
        (KIMI | {"model_type": "deepseek_v2", "scoring_func": None}, "norm_topk_prob is true"),
        (quantized("awq"), 'quantization_config.quant_method is "awq"'),
        (quantized("fp8", weight_block_size=[64, 64]), "weight_block_size is [64, 64]"),
        (quantized("fp8", expert_dtype="int4"), 'expert_dtype is "int4"'),
        (quantized("modelopt", quant_algo="NVFP4_AWQ"), 'quant_algo is "NVFP4_AWQ"'),
        (quantized("compressed-tensors", transform_config={"a": 1}), "transform_config is"),
        (grouped(INT4), "config_groups.a.weights is"),
        (grouped(writing.group("block"), writing.group("mxfp8")), "found block, mxfp8"),
        (7, "source is 7"),
        ("no/such/folder", "does not exist"),
    ],
)
def test_a_refusal_names_the_key(config, message):
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        fc.describe_model(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n}', "is not valid JSON"),
        ("[]", "holds a list"),
        ('{"num_experts": 8, "num_experts": 4}', "gives num_experts twice"),
    ],
)
def test_bad_files(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(fc.FiCompatError, match=message):
        fc.describe_model(tmp_path)


def refusal(config):
    with pytest.raises(fc.FiCompatError) as raised:
        fc.describe_model(config)
    return str(raised.value)


def test_a_refusal_names_all_that_is_lacking():
    said = refusal(grouped(INT4) | {"model_type": "new_moe", "hidden_act": "situ"})
    assert "lacks this model's routing and activation and format" in said
    assert all(each in said for each in ('"new_moe"', '"situ"', "INT4"))


@pytest.mark.parametrize("config", [grouped(INT4), QWEN | {"hidden_act": "situ"}])
def test_a_router_is_not_offered_where_the_experts_are_lacking(config):
    assert "rout" not in refusal(config).lower()


def test_the_command_line_offers_nothing_that_only_python_can_do(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN | {"model_type": "new_moe"}))
    assert "register_family('new_moe'" in refusal(tmp_path)
    with pytest.raises(fc.FiCompatError, match=r"its routing is not known\.$"):
        models.resolve(str(tmp_path))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "new_moe", "expert_count": 64},
        {"model_type": "new_moe", "moe": {"n_experts": 64}},
        {"model_type": "qwen3_moe"},
        *({"model_type": name} for name in families.UNSUPPORTED),
    ],
)
def test_a_moe_model_is_never_called_dense(config):
    assert "dense" not in refusal(config)


@pytest.fixture
def _own_families(monkeypatch):
    """Lets a test register `new_moe`."""
    monkeypatch.setitem(families.FAMILIES, "new_moe", None)


@pytest.mark.usefixtures("_own_families")
def test_a_registered_family():
    config = KIMI | {"model_type": "new_moe", "routed_scaling_factor": None, "gain": 2.827}
    config |= {"norm_topk_prob": None}
    fc.register_family(
        "new_moe",
        like="deepseek_v3",
        keys={"routed_scaling_factor": "gain"},
        values={"norm_topk_prob": True},
    )
    assert fc.describe_model(config) == replace(fc.describe_model(KIMI), model_type="new_moe")
    assert "swiglu_limit is 7" in refusal(config | {"swiglu_limit": 7})


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("qwen3_moe", {"like": "mixtral"}, "cannot be redefined"),
        ("new_moe", {"like": "qwen3moe"}, "Did you mean 'qwen3_moe'"),
        ("new_moe", {"like": "mixtral", "values": {"top_k": 2}}, "'top_k'"),
        ("new_moe", {"like": "mixtral", "values": {"scoring_func": "sigmoid"}}, "in like="),
        ("new_moe", {"like": "mixtral", "keys": {"n_group": 4}}, "name of a config key"),
    ],
)
def test_a_bad_family_is_not_registered(name, arguments, message):
    before = dict(families.FAMILIES)
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        fc.register_family(name, **arguments)
    assert before == families.FAMILIES


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


@pytest.mark.parametrize("model_type", ["deepseek_ref", "deepseek_v4"])
def test_values_that_engines_differ_over_are_asked_for(model_type):
    config = without(KIMI, "scoring_func", "routed_scaling_factor")
    config |= {"model_type": model_type, "num_hash_layers": 1}
    said = refusal(config)
    assert "routed_scaling_factor is missing, and swiglu_limit is missing" in said
    assert "Add to the config" in said
    described = fc.describe_model(config | {"routed_scaling_factor": 2.5, "swiglu_limit": 9})
    assert described.activation == fc.SwiGLU(limit=9)
    assert routers.describe(described.router(torch.zeros(384)))[0].scale == 2.5


def test_a_null_is_not_taken_for_the_default():
    """transformers renormalises without the key, and does not with a null."""
    config = without(KIMI, "norm_topk_prob") | {"model_type": "sarvam_mla"}
    assert fc.describe_model(config) == fc.describe_model(config | {"norm_topk_prob": True})
    assert "norm_topk_prob is missing" in refusal(config | {"norm_topk_prob": None})


def test_how_many_groups_to_keep_is_not_guessed():
    """transformers keeps one, and vLLM all."""
    config = without(KIMI, "n_group", "topk_group") | {"model_type": "param2moe"}
    assert fc.describe_model(config) == fc.describe_model(config | {"n_group": 1})
    assert "topk_group is missing" in refusal(config | {"n_group": 8})


def test_a_file_name_that_is_too_long_is_just_not_there(tmp_path):
    assert models.files.Folder(tmp_path / "config.json").find("x" * 5000) is None


@pytest.mark.parametrize("gpu", ["sm_89", "sm_90", "sm_100", "sm_120", "sm_121"])
@pytest.mark.parametrize("algorithm", [*writing.ALGORITHMS.values(), "W4A16_NVFP4"])
def test_every_format_has_a_gpu_backend_without_flashinfer(algorithm, gpu, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(quantized("modelopt", quant_algo=algorithm)))
    (spec,) = models.resolve(str(tmp_path)).values()
    assert plan.choose(fc.Features("missing"), gpus.named(gpu), spec).backend == "triton"
