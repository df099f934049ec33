"""Each family, saved by transformers, against transformers' own MoE block."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import fi_compat as fc
from fi_compat.models.families import BUILT_IN, UNSUPPORTED
from tests.support import dense, oracle, problems, tiny_models
from tests.support.tiny_models import EXPERTS, HIDDEN, INNER

X = problems.activations(24, HIDDEN)
ALL = [*tiny_models.SETTINGS, *tiny_models.OTHERS]


def assert_loads_as(block, folder, layer=1):
    weights, router, gate = fc.load_layer(folder, layer)
    is_gemma = hasattr(block, "self_attn")
    seen_by_gate = torch.rms_norm(X.float(), [HIDDEN], eps=1e-6) if is_gemma else X.float()
    got = fc.fp8_moe(X, fc.prepare(weights, router), router_logits=seen_by_gate @ gate.T)
    oracle.assert_right(got, tiny_models.routed_output(block, X))

    # With the same rounded weights in both, only bf16's rounding of the result remains.
    gate_up, down = dense.matrices(weights)
    if is_gemma:
        down = down / block.router.per_expert_scale.detach()[:, None, None]
    tiny_models.overwrite(block.experts, gate_up, down)
    assert oracle.relative_errors(got, tiny_models.routed_output(block, X))[1] < 0.005


@pytest.mark.parametrize("model_type", ALL)
def test_a_saved_model_matches_its_own_block(model_type, tmp_path):
    model = tiny_models.build(model_type)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    blocks, described = tiny_models.blocks(model), fc.describe_model(tmp_path)
    assert described == fc.describe_model(model.config)
    assert described.moe_layers == tuple(blocks)
    sizes = described.num_experts, described.hidden_size, described.intermediate_size
    assert (*sizes, described.format) == (EXPERTS, HIDDEN, INNER, None)
    assert_loads_as(blocks[1], tmp_path)


# Other names for an architecture that is checked.
ALIASES = {"kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl_text"}
ALIASES |= {"deepseek_ref": "deepseek_v4"}


@pytest.mark.parametrize(("alias", "model_type"), ALIASES.items())
def test_another_name_for_an_architecture(alias, model_type, tmp_path):
    model = tiny_models.build(model_type)
    model.save_pretrained(tmp_path)
    renamed = model.config.to_dict() | {"model_type": alias}
    (tmp_path / "config.json").write_text(json.dumps(renamed))
    assert_loads_as(tiny_models.blocks(model)[1], tmp_path)


WITH_DEFAULTS = [name for name, each in BUILT_IN.items() if each.values.keys() & set(each.reads)]


@pytest.mark.parametrize("name", WITH_DEFAULTS)
def test_a_default_is_transformers_own(name):
    family = BUILT_IN[name]
    defaults = {key: value for key, value in family.values.items() if key in family.reads}
    known = (each for each in (f"{name}_text", name) if each in transformers.CONFIG_MAPPING)
    model_type = next(known, ALIASES.get(name))
    tiny_models.require(model_type)
    for key, value in defaults.items():
        theirs = getattr(transformers.CONFIG_MAPPING[model_type](), key)
        assert value == (1 if theirs is None and key.endswith("group") else theirs), key


def test_no_family_goes_unchecked():
    checked = {name.removesuffix("_text") for name in (*ALL, *ALIASES)}
    # The first has a test of its own, and tests/engines holds the second to vLLM's model.
    assert BUILT_IN.keys() - checked == {"qwen3_omni_moe", "deepseek_v41"}


def test_every_architecture_with_experts_is_supported_or_has_its_reason():
    folders = {
        path.parent.name
        for path in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
        if re.search(r"self\.experts\b|^class \w+(Experts|MoE|Moe)\(", path.read_text(), re.M)
    }
    module_of = transformers.models.auto.configuration_auto.model_type_to_module_name
    assert len(folders) >= 60
    assert folders - {module_of(name) for name in (*BUILT_IN, *UNSUPPORTED)} == set()


def test_a_hash_layer_chooses_by_token(tmp_path):
    model = tiny_models.build("deepseek_v4")
    model.save_pretrained(tmp_path)
    assert fc.describe_model(tmp_path).hash_layers == (0,)
    weights, router, gate = fc.load_layer(tmp_path, 0)
    tokens = torch.arange(len(X))
    topk_weights, topk_ids = router.select_by_token(X.float() @ gate.T, tokens)
    layer = fc.prepare(weights, router)
    got = fc.fp8_moe(X, layer, topk_ids=topk_ids, topk_weights=topk_weights)
    expected = tiny_models.routed_output(tiny_models.blocks(model)[0], X, tokens[None])
    oracle.assert_right(got, expected)
    with pytest.raises(fc.FiCompatError, match="select_by_token"):
        fc.fp8_moe(X, layer, router_logits=X.float() @ gate.T)


def test_latent_experts_run_between_the_callers_projections(tmp_path):
    model = tiny_models.build("nemotron_h", moe_latent_size=128)
    model.save_pretrained(tmp_path)
    block = tiny_models.blocks(model)[1]
    expected = tiny_models.routed_output(block, X)
    weights, router, gate = fc.load_layer(tmp_path, 1)
    assert (fc.describe_model(tmp_path).hidden_size, gate.shape[1]) == (128, HIDDEN)
    with torch.no_grad():
        latent = block.fc1_latent_proj(X.float()).bfloat16()
        got = fc.fp8_moe(latent, fc.prepare(weights, router), router_logits=X.float() @ gate.T)
        oracle.assert_right(block.fc2_latent_proj(got.float()), expected)


@pytest.mark.parametrize(
    ("model_type", "changes", "saving"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, {"save_original_format": False}),
        ("granitemoe", {}, {"save_original_format": False}),
        ("deepseek_v2", {"topk_method": "greedy", "n_group": 1, "topk_group": 1}, {}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": False}, {}),
        ("lfm2_moe", {"use_expert_bias": False}, {}),
        ("nemotron_h", {}, {"save_original_format": False}),
        ("llama4_text", {"intermediate_size": HIDDEN}, {}),  # Now down is the square one.
    ],
)
def test_other_settings_and_fused_saves(model_type, changes, saving, tmp_path):
    model = tiny_models.build(model_type, **changes)
    model.save_pretrained(tmp_path, **saving)
    assert_loads_as(tiny_models.blocks(model)[1], tmp_path)


def test_qwen3_vl_nests_its_text_model(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    vision |= {"out_hidden_size": 16, "deepstack_visual_indexes": []}
    text = tiny_models.config("qwen3_vl_moe_text").to_dict()
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = tiny_models.randomized(transformers.Qwen3VLMoeForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    assert_loads_as(tiny_models.blocks(model)[1], tmp_path)


def test_qwen3_omni_gives_the_thinker_and_not_the_talker(tmp_path):
    from safetensors.torch import save_file
    from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni

    text = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": EXPERTS}
    text |= {"num_experts_per_tok": 3, "norm_topk_prob": False}
    config = transformers.Qwen3OmniMoeConfig(thinker_config={"text_config": text})
    config.save_pretrained(tmp_path)
    block = omni.Qwen3OmniMoeThinkerTextSparseMoeBlock(config.thinker_config.text_config)
    tensors = {}
    for name, tensor in block.state_dict().items():
        tensor.normal_(0, 1 / 16, generator=problems.generator(len(name)))
        tensors[f"thinker.model.layers.1.mlp.{name}"] = tensor
        tensors[f"talker.model.layers.1.mlp.{name}"] = torch.zeros(1)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_loads_as(block, tmp_path)


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        ({}, "block"),
        ({"scale_fmt": "ue8m0"}, "block"),
        ({"weight_block_size": None}, "per-tensor"),
        ({"weight_block_size": None, "activation_scheme": "static"}, "per-tensor"),
        ({"weight_block_size": (1, 32), "scale_fmt": "ue8m0"}, "mxfp8"),
    ],
)
def test_transformers_own_fp8(settings, format, tmp_path):
    model = tiny_models.build("qwen3_moe")
    expected = tiny_models.routed_output(tiny_models.blocks(model)[1], X)
    tiny_models.to_fp8(model, **settings).save_pretrained(tmp_path, save_original_format=False)
    assert fc.describe_model(model.config).format == format
    weights, router, gate = fc.load_layer(tmp_path, 1)
    assert type(weights) is dense.KINDS[format]
    stored = tiny_models.blocks(model)[1].experts.gate_up_proj
    assert torch.equal(weights.gate_up.view(torch.uint8), stored.view(torch.uint8))
    topk_weights, ids = router.select_experts(X.float() @ gate.T)
    oracle.assert_right(dense.output(weights, X, ids, topk_weights), expected)
