"""What published checkpoints hold besides one format's layers: MTP, four bits and odd scales."""

import re
from dataclasses import replace

import pytest
import torch

import fi_compat as fc
from fi_compat import models
from tests.checkpoints import writing
from tests.checkpoints.test_loading import SHARES, assert_same, floats, quantized
from tests.checkpoints.writing import PREFIX
from tests.support import dense, oracle, problems

X = problems.activations(16, 384) / 16
IDS = torch.stack([torch.arange(16) % 3, (torch.arange(16) + 1) % 3], 1)
MIX = torch.full((16, 2), 0.5)


def at(prefix, format):
    stored = writing.quantized(quantized(format), "modelopt")[1]
    return {name.replace(PREFIX, prefix): tensor for name, tensor in stored.items()}


def mixed(algorithms):
    listed = {f"{prefix}experts": {"quant_algo": each} for prefix, each in algorithms.items()}
    scheme = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    scheme["quantized_layers"] = listed
    return writing.config(3, 384, 256, quantization_config=scheme)


@pytest.mark.parametrize("mtp", ["mtp.layers.0.mlp.", "model.layers.2.mlp.", "mtp.0.ffn."])
def test_an_mtp_layer_has_a_format_of_its_own(mtp, tmp_path):
    stored = at(PREFIX, "nvfp4") | at(mtp, "block")
    writing.save(tmp_path, mixed({PREFIX: "NVFP4", mtp: "FP8_BLOCK_SCALES"}), stored)
    assert fc.describe_model(tmp_path).format == "nvfp4"
    assert_same(fc.load_layer(tmp_path, 1)[0], quantized("nvfp4"))
    assert_same(fc.load_layer(tmp_path, 0, mtp=True)[0], quantized("block"))
    with pytest.raises(fc.FiCompatError, match=re.escape(f"Give 0 for {mtp}")):
        fc.load_layer(tmp_path, 1, mtp=True)

    writing.save(tmp_path, mixed({PREFIX: "NVFP4", mtp: "INT4_AWQ"}), stored)
    assert_same(fc.load_layer(tmp_path, 1)[0], quantized("nvfp4"))
    with pytest.raises(fc.FiCompatError, match="INT4_AWQ"):
        fc.load_layer(tmp_path, 0, mtp=True)


def test_layers_in_two_formats_are_loaded_and_planned_as_each_is(tmp_path):
    first = "model.layers.0.mlp."
    config = mixed({first: "FP8", PREFIX: "MXFP8"}) | {"mlp_only_layers": []}
    writing.save(tmp_path, config, at(first, "per-tensor") | at(PREFIX, "mxfp8"))
    assert_same(fc.load_layer(tmp_path, 0)[0], quantized("per-tensor"))
    assert_same(fc.load_layer(tmp_path, 1)[0], quantized("mxfp8"))
    planned = models.resolve(str(tmp_path)).values()
    assert [each.format.name for each in planned] == ["per-tensor", "mxfp8"]


def test_gpt_oss_s_blocks_mean_what_transformers_takes_them_for(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    random, stored, meant = problems.generator(0), {}, {}
    for name, rows, columns in (("gate_up", 512, 384), ("down", 384, 256)):
        shape = 3, rows, columns // 32
        parts = {
            "blocks": torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8),
            "scales": torch.randint(120, 124, shape, generator=random, dtype=torch.uint8),
            "bias": torch.randn(3, rows, generator=random),
        }
        stored |= {f"{PREFIX}experts.{name}_proj_{key}": each for key, each in parts.items()}
        meant[name] = convert_moe_packed_tensors(parts["blocks"], parts["scales"]).float().mT
    stored |= {f"{PREFIX}router.weight": torch.ones(3, 384), f"{PREFIX}router.bias": torch.ones(3)}
    config = writing.config(3, 384, 256, model_type="gpt_oss", intermediate_size=256)
    writing.save(tmp_path, config | {"quantization_config": {"quant_method": "mxfp4"}}, stored)

    weights = fc.load_layer(tmp_path, 1)[0]
    order = torch.arange(512).view(256, 2).T.flatten()  # The gate's rows are the even ones.
    gate_up, down = dense.matrices(weights)
    assert torch.equal(gate_up, meant["gate_up"][:, order])
    assert torch.equal(down, meant["down"])
    assert torch.equal(weights.gate_up_bias, stored[f"{PREFIX}experts.gate_up_proj_bias"][:, order])
    assert weights.activation == fc.SwiGLU(1.702, 1, 7)
    for ranks in SHARES:
        assert_same(fc.load_layer(tmp_path, 1, **ranks)[0], weights.shard(**ranks))


def test_deepseek_v4_keeps_four_bits_in_signed_bytes(tmp_path):
    names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2", "weight_scale": "scale"}
    stored = {"layers.1.ffn.gate.bias": torch.ones(3)}
    for name, tensor in at("layers.1.ffn.", "mxfp4").items():
        kind = torch.int8 if name.endswith("proj.weight") else torch.float8_e8m0fnu
        renamed = ".".join(names.get(part, part) for part in name.split("."))
        stored[renamed] = tensor.view(kind) if "experts" in name else tensor
    config = writing.config(3, 384, 256, model_type="deepseek_v4", expert_dtype="fp4")
    config |= {"swiglu_limit": 10, "routed_scaling_factor": 1.5, "num_hash_layers": 0}
    config["quantization_config"] = writing.quantization("block", "native")
    weights, router, _ = fc.load_layer(writing.save(tmp_path, config, stored), 1)
    assert_same(weights, replace(quantized("mxfp4"), activation=fc.SwiGLU(limit=10)))
    assert isinstance(router, fc.SqrtSoftplusRouter)


def run(weights):
    layer = fc.prepare(weights, fc.SoftmaxRouter(2))
    return fc.fp8_moe(X, layer, topk_ids=IDS, topk_weights=MIX)


def calibrated(format, dead):
    gate_up, down = (each.clone() for each in floats())
    if dead:
        gate_up[2, 256:] = 0
    inputs, inner = torch.tensor([0.5] * 3), torch.tensor([16.0] * 3)
    largest = 448 * 6 if format == "nvfp4" else 448
    weights = dense.KINDS[format].quantize(gate_up, down)
    return replace(weights, input_scale=inputs / largest, down_input_scale=inner / largest)


def with_scale(folder, weights, value, writer="modelopt"):
    config, stored = writing.quantized(weights, writer)
    (name,) = (each for each in stored if each.startswith(f"{PREFIX}experts.2.down_proj.input"))
    del stored[name]
    if value is not None:
        stored[name] = torch.tensor(value)
    return writing.save(folder, config, stored)


@pytest.mark.parametrize("writer", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("value", [0.0, None])
@pytest.mark.parametrize("format", ["per-tensor", "nvfp4"])
def test_a_dead_expert_needs_no_input_scale(format, value, writer, tmp_path):
    sound = calibrated(format, dead=True)
    loaded = fc.load_layer(with_scale(tmp_path, sound, value, writer), 1)[0]
    assert oracle.relative_errors(run(loaded), run(sound))[1] < 0.01


@pytest.mark.parametrize("format", ["per-tensor", "nvfp4"])
def test_a_live_expert_s_absurd_scale_is_named(format, tmp_path):
    sound = calibrated(format, dead=False)
    with pytest.warns(UserWarning, match="down_input_scale is 1e-30 for expert 2"):
        loaded = fc.load_layer(with_scale(tmp_path, sound, 1e-30), 1)[0]
    assert oracle.relative_errors(run(loaded), run(sound))[1] < 0.01
    with pytest.raises(fc.FiCompatError, match="down_input_scale is 0 for expert 2"):
        fc.load_layer(with_scale(tmp_path, sound, 0.0), 1)
    with pytest.raises(fc.FiCompatError, match=r"no tensor \S+experts.2.down_proj.input_scale"):
        fc.load_layer(with_scale(tmp_path, sound, None), 1)


def test_a_global_scale_that_the_format_has_no_use_for_is_refused(tmp_path):
    config, stored = writing.quantized(quantized("mxfp4"), "modelopt")
    stored[f"{PREFIX}experts.1.down_proj.weight_scale_2"] = torch.tensor(0.01)
    with pytest.raises(fc.FiCompatError, match=r"weight_scale_2 .* would change the result"):
        fc.load_layer(writing.save(tmp_path, config, stored), 1)


@pytest.mark.parametrize("announced", ["by algorithm", "by group", "not"])
def test_weight_only_nvfp4(announced, tmp_path):
    config, stored = writing.quantized(quantized("nvfp4"), "modelopt")
    stored = {name: each for name, each in stored.items() if not name.endswith("input_scale")}
    group = writing.group("nvfp4") | {"input_activations": None}
    config["quantization_config"] |= {
        "by algorithm": {"quant_algo": "W4A16_NVFP4"},
        "by group": {"config_groups": {"group_0": group}},
    }.get(announced, {})
    writing.save(tmp_path, config, stored)
    if announced == "not":
        with pytest.warns(UserWarning, match="loaded as weight-only"):
            weights = fc.load_layer(tmp_path, 1)[0]
    else:
        weights = fc.load_layer(tmp_path, 1)[0]
    assert weights.input_scale is None
    oracle.assert_right(run(weights), dense.output(quantized("nvfp4"), X, IDS, MIX))
