"""Each family, saved by transformers, against transformers' own MoE block."""

import pytest
import torch
import transformers

import fi_compat as fc
from fi_compat.models.families import FAMILIES
from tests import dense, oracle, problems, tiny_models
from tests.tiny_models import EXPERTS, HIDDEN, INNER

X = problems.activations(24, HIDDEN)


def assert_loads_as(block, folder, layer=1):
    weights, router, gate = fc.load_layer(folder, layer)
    got = fc.fp8_moe(X, fc.prepare(weights, router), router_logits=X.float() @ gate.T)
    oracle.assert_right(got, tiny_models.routed_output(block, X))

    # With the same rounded weights in both, only bf16's rounding of the result remains.
    for name, matrices in zip(("gate_up_proj", "down_proj"), dense.matrices(weights), strict=True):
        turned = type(block).__name__.startswith("Llama4")
        getattr(block.experts, name).data = matrices.mT if turned else matrices
    assert oracle.relative_errors(got, tiny_models.routed_output(block, X))[1] < 0.005


@pytest.mark.parametrize("model_type", tiny_models.SETTINGS)
def test_a_saved_model_matches_its_own_block(model_type, tmp_path):
    model = tiny_models.build(model_type)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    blocks, described = tiny_models.blocks(model), fc.describe_model(tmp_path)
    assert described == fc.describe_model(model.config)
    assert described.moe_layers == tuple(blocks)
    sizes = described.num_experts, described.hidden_size, described.intermediate_size
    assert (*sizes, described.format) == (EXPERTS, HIDDEN, INNER, None)
    assert_loads_as(blocks[1], tmp_path)


def test_no_family_goes_unchecked():
    checked = {name.removesuffix("_text") for name in tiny_models.SETTINGS}
    # Kimi-K2's config names DeepSeek-V3's classes, and Qwen3-Omni has a test of its own.
    assert FAMILIES.keys() - checked == {"kimi_k2", "qwen3_omni_moe"}


@pytest.mark.parametrize(
    ("model_type", "changes", "saving"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, {"save_original_format": False}),
        ("granitemoe", {}, {"save_original_format": False}),
        ("deepseek_v2", {"topk_method": "greedy", "n_group": 1, "topk_group": 1}, {}),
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
