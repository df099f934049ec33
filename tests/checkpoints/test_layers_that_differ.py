"""Models whose layers differ: a cap after SiLU in some, or MTP layers with experts of their own."""

import re
from dataclasses import replace

import pytest
import torch

import fi_compat as fc
from fi_compat import models
from tests.checkpoints import writing
from tests.checkpoints.test_families import assert_loads_as
from tests.checkpoints.test_loading import assert_same, quantized
from tests.checkpoints.test_published import at
from tests.support import tiny_models

KEYS = {"step3p5": "swiglu_limits", "bailing_hybrid": "expert_swiglu_limit_list"}
_BLOCK = writing.quantization("block", "native")
STEP = writing.config(3, 384, 256, model_type="step3p5", quantization_config=_BLOCK)
STEP |= {"mlp_only_layers": [], "num_hidden_layers": 3, "moe_router_scaling_factor": 3.0}
V41 = writing.config(3, 384, 256, model_type="deepseek_v41", swiglu_limit=10)
V41 |= {"routed_scaling_factor": 1.5}
V41["quantization_config"] = _BLOCK | {"weight_block_size": [32, 32], "expert_dtype": "fp4"}


def step_layer(prefix, format="block"):
    return at(prefix, format) | {f"{prefix}gate.e_score_correction_bias": torch.zeros(3)}


@pytest.mark.parametrize("model_type", KEYS)
def test_each_layer_matches_transformers_own_block(model_type, tmp_path):
    changes = {KEYS[model_type]: [0, 0.75], "mlp_layer_types": ["sparse"] * 2}
    model = tiny_models.build(model_type, **changes)
    model.save_pretrained(tmp_path)
    described = fc.describe_model(tmp_path)
    assert described == fc.describe_model(model.config)
    assert [*map(described.activation_of, (0, 1))] == [fc.SwiGLU(), fc.SwiGLUStep(0.75)]
    for layer, block in tiny_models.blocks(model).items():
        assert_loads_as(block, tmp_path, layer)


@pytest.mark.parametrize(
    ("limits", "activation"),
    [
        ([0, None, 0.0], fc.SwiGLU()),
        ([], fc.SwiGLU()),
        ([0, 0, 0, 7], fc.SwiGLU()),  # Only the MTP layer has one.
        ([7, 7, 7], fc.SwiGLUStep(7)),
        ([0, 0, 7], None),
        ([4, 7, 7], None),
    ],
)
def test_a_model_has_one_activation_only_if_all_its_layers_do(limits, activation):
    nested = {"model_type": "step3p7", "text_config": STEP | {"swiglu_limits": limits}}
    assert fc.describe_model(nested).activation == activation


@pytest.mark.parametrize("mtp", ["model.layers.3.mlp.", "model.layers.3.mtp_block.mlp.", "mtp.0."])
def test_an_mtp_layers_limit_follows_the_main_stacks(mtp, tmp_path):
    writing.save(tmp_path, STEP | {"swiglu_limits": [1, 2, 3, 4]}, step_layer(mtp))
    assert fc.load_layer(tmp_path, 0, mtp=True)[0].activation == fc.SwiGLUStep(4)
    writing.save(tmp_path, STEP | {"swiglu_limits": [1, 2, 3]}, step_layer(mtp))
    assert fc.load_layer(tmp_path, 0, mtp=True)[0].activation == fc.SwiGLU()


@pytest.mark.parametrize(("up_scale", "width"), [(0.5, 1), (0.25, 2)])
def test_equal_per_tensor_scales_are_joined_for_flashinfers_limit(up_scale, width, tmp_path):
    stored = step_layer(writing.PREFIX, "per-tensor")
    for name in stored:
        if found := re.search(r"(gate|up)_proj.weight_scale", name):
            stored[name] = torch.tensor(up_scale if found[1] == "up" else 0.5)
    scheme = writing.quantization("per-tensor", "modelopt")
    config = STEP | {"swiglu_limits": [0, 7, 0], "quantization_config": scheme}
    weights = fc.load_layer(writing.save(tmp_path, config, stored), 1)[0]
    assert weights.gate_up_scale.tolist() == [[0.5, up_scale][:width]] * 3


def test_the_command_line_plans_each_kind_of_layer(tmp_path):
    algorithms = dict(enumerate(["NVFP4", "NVFP4", "NVFP4", "FP8_BLOCK_SCALES"]))
    listed = {f"model.layers.{n}.moe.experts": {"quant_algo": a} for n, a in algorithms.items()}
    scheme = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    changes = {"num_hidden_layers": 4, "swiglu_limits": [0, 0, 4, 7], "quantization_config": scheme}
    found = models.resolve(str(writing.save(tmp_path, STEP | changes, {})))
    assert {
        name.removeprefix(str(tmp_path)): (spec.format.name, spec.activation, spec.terms)
        for name, spec in found.items()
    } == {
        "": ("nvfp4", fc.SwiGLU, set()),
        " (SwiGLUStep layers)": ("nvfp4", fc.SwiGLUStep, {"limit"}),
        " (block FP8 SwiGLUStep layers)": ("block", fc.SwiGLUStep, {"limit"}),
    }


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (STEP | {"swiglu_limits": [0, 7]}, "expected an entry for each of the 3 layers"),
        (STEP | {"swiglu_limits": 7}, "swiglu_limits is 7; expected a list"),
        (STEP | {"swiglu_limits": [0, -7, 0]}, "layer 1 has -7, expected a finite number above"),
        (STEP | {"swiglu_limits": [0, 0, "7"]}, "layer 2 has '7'"),
        (STEP | {"swiglu_limits": [0, 0, True]}, "layer 2 has True"),
        (STEP | {"swiglu_limits": [7], "num_hidden_layers": None}, "num_hidden_layers is missing"),
        (STEP | {"expert_swiglu_limit_list": [0, 0, 7]}, "lists its limits under swiglu_limits"),
        (STEP | {"model_type": "exaone_moe", "swiglu_limits": [0, 0, 7]}, "before SiLU, after it"),
        (V41 | {"num_hash_layers": 1}, "num_hash_layers is 1; deepseek_v41's routing is only"),
        (V41 | {"swiglu_limit": None}, "swiglu_limit is missing"),
    ],
)
def test_a_config_that_leaves_a_layer_in_doubt_is_refused(config, message):
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        fc.describe_model(config)


@pytest.mark.parametrize("layer", [-1, "1", True, None])
def test_a_layer_is_a_number(layer):
    with pytest.raises(fc.InputError, match="expected an integer of at least 0"):
        fc.describe_model(STEP).activation_of(layer)


def v41_layer(prefix, format="mxfp4"):
    return at(prefix, format) | {f"{prefix}gate.bias": torch.arange(3.0)}


def test_deepseek_v41_has_no_hash_layers_and_drafts_with_other_experts(tmp_path):
    config = V41 | {"num_experts": 6, "dspark_n_routed_experts": 3, "dspark_num_experts_per_tok": 1}
    described = fc.describe_model(writing.save(tmp_path, config, v41_layer("mtp.0.ffn.")))
    assert (described.num_experts, described.top_k, described.hash_layers) == (6, 2, ())
    weights, router, _ = fc.load_layer(tmp_path, 0, mtp=True)
    assert_same(weights, replace(quantized("mxfp4"), activation=fc.SwiGLU(limit=10)))
    assert (type(router), router.top_k, router.scale) == (fc.SqrtSoftplusRouter, 1, 1.5)


def test_the_bias_for_image_tokens_is_not_passed_over_in_silence(tmp_path):
    stored = v41_layer("layers.1.ffn.") | {"layers.1.ffn.gate.bias_vl": torch.ones(3)}
    with pytest.warns(fc.FiCompatWarning, match="router is for text tokens.*gate.bias_vl"):
        router = fc.load_layer(writing.save(tmp_path, V41, stored), 1)[1]
    assert router.bias.tolist() == [0, 1, 2]


def test_an_nvfp4_export_keeps_the_layers_that_it_ignores(tmp_path):
    scheme = V41["quantization_config"] | {"moe_quant_algo": "NVFP4", "ignore": ["mtp.*"]}
    stored = v41_layer("layers.1.ffn.", "nvfp4") | v41_layer("mtp.0.ffn.")
    writing.save(tmp_path, V41 | {"quantization_config": scheme}, stored)
    assert fc.describe_model(tmp_path).format == "nvfp4"
    assert type(fc.load_layer(tmp_path, 1)[0]) is fc.Nvfp4Weights
    assert type(fc.load_layer(tmp_path, 0, mtp=True)[0]) is fc.Mxfp4Weights
