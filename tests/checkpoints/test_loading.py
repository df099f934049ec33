import functools
import json
import re
import sys
from dataclasses import replace

import pytest
import torch

import fi_compat as fc
from fi_compat.checkpoints import experts
from tests.checkpoints import writing
from tests.checkpoints.writing import PREFIX
from tests.support import dense, oracle, problems

SHARES = [
    {},
    {"tp_rank": 1, "tp_size": 2, "ep_rank": 1, "ep_size": 2},
    {"tp_rank": 1, "tp_size": 19, "ep_rank": 0, "ep_size": 3},
]


@pytest.fixture(autouse=True)
def _several_bands(monkeypatch):
    monkeypatch.setattr(experts, "_LEAST_BAND", 2**15)


@functools.cache
def floats(hidden=384, inner=256):
    random = problems.generator(0)
    return tuple(
        (
            torch.randn(3, *shape, generator=random) * torch.rand(3, shape[0], 1, generator=random)
        ).bfloat16()
        for shape in ((2 * inner, hidden), (hidden, inner))
    )


@functools.cache
def quantized(format):
    weights = dense.KINDS[format].quantize(*floats())
    if format in ("per-tensor", "nvfp4"):
        scales = torch.tensor([0.5, 0.25, 2.0])
        return replace(weights, input_scale=scales, down_input_scale=scales * 4)
    return weights


def assert_same(got, expected):
    assert type(got) is type(expected)
    for name, value in vars(expected).items():
        if not torch.is_tensor(value):
            assert getattr(got, name) == value
        elif value.element_size() == 1:
            assert torch.equal(getattr(got, name).view(torch.uint8), value.view(torch.uint8)), name
        else:
            torch.testing.assert_close(getattr(got, name), value, rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("format", "writer", "layout"),
    [
        *((format, "compressed-tensors", "separate") for format in dense.KINDS),
        *((format, "modelopt", "transposed") for format in dense.KINDS),
        ("nvfp4", "modelopt", "separate"),
        ("block", "native", "separate"),
        ("block", "native", "fused"),
        ("per-tensor", "native", "separate"),
    ],
)
def test_a_rank_loads_what_shard_would_give_it(format, writer, layout, tmp_path):
    whole = quantized(format)
    writing.save(tmp_path, *writing.quantized(whole, writer, layout))
    for ranks in SHARES:
        assert_same(fc.load_layer(tmp_path, 1, **ranks)[0], whole.shard(**ranks))


@pytest.mark.parametrize("layout", ["separate", "transposed"])
@pytest.mark.parametrize("format", ["block", "per-tensor", "per-channel", "mxfp8"])
def test_floats_are_quantised_as_quantize_does(format, layout, tmp_path):
    writing.save(tmp_path, *writing.floats(*floats(), layout))
    whole = dense.KINDS[format].quantize(*floats())
    assert_same(fc.load_layer(tmp_path, 1, format=format)[0], whole)
    for ranks in SHARES[1:]:
        part = fc.load_layer(tmp_path, 1, format=format, **ranks)[0]
        for pair in zip(dense.matrices(part), dense.matrices(whole.shard(**ranks)), strict=True):
            assert oracle.relative_errors(*pair)[0] < 0.05


def test_sizes_that_are_no_whole_blocks(tmp_path):
    gate_up, down = floats(128, 192)
    writing.save(tmp_path, *writing.floats(gate_up, down))
    assert type(fc.load_layer(tmp_path, 1)[0]) is fc.PerChannelFp8Weights
    pad = torch.nn.functional.pad
    padded = pad(gate_up.view(3, 2, 192, 128), (0, 0, 0, 64)).flatten(1, 2), pad(down, (0, 64))
    expected = fc.BlockFp8Weights.quantize(*padded)
    assert_same(fc.load_layer(tmp_path, 1, format="block")[0], expected)

    config, stored = writing.quantized(expected, "native")
    for name in [name for name in stored if name.endswith("proj.weight")]:
        stored[name] = stored[name][:192, :192].contiguous()
    writing.save(tmp_path, config | {"moe_intermediate_size": 192}, stored)
    assert_same(fc.load_layer(tmp_path, 1)[0], expected)


def test_modelopt_s_own_config_file(tmp_path):
    config, stored = writing.quantized(quantized("per-tensor"), "modelopt")
    writing.save(tmp_path, config | {"quantization_config": None}, stored)
    with pytest.raises(
        fc.FiCompatError, match="F8_E4M3, but the config has no quantization_config"
    ):
        fc.load_layer(tmp_path, 1)
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "FP8"}})
    )
    assert_same(fc.load_layer(tmp_path, 1)[0], quantized("per-tensor"))


def test_a_layer_that_the_quantiser_left_in_float(tmp_path):
    config, stored = writing.floats(*floats())
    scheme = writing.quantization("per-tensor", "modelopt")
    writing.save(tmp_path, config | {"quantization_config": scheme}, stored)
    assert_same(fc.load_layer(tmp_path, 1)[0], fc.PerTensorFp8Weights.quantize(*floats()))


def test_nothing_loaded_still_maps_the_file(tmp_path):
    config, stored = writing.quantized(quantized("block"), "native")
    gate = stored[PREFIX + "gate.weight"] = stored[PREFIX + "gate.weight"].float()
    path = writing.save(tmp_path, config, stored) / "model.safetensors"
    weights, _, loaded = fc.load_layer(tmp_path, 1)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(loaded, gate)
    assert_same(weights, quantized("block"))


def by_expert(name):
    return f"{name.split('.')[5]}.safetensors" if ".experts." in name else "rest.safetensors"


def test_only_this_rank_s_shards_are_needed_and_a_bad_one_is_named(tmp_path):
    writing.save(tmp_path, *writing.quantized(quantized("block"), "native"), by_expert)
    (tmp_path / "0.safetensors").unlink()
    cut_short = tmp_path / "1.safetensors"
    cut_short.write_bytes(cut_short.read_bytes()[:-9])
    load = functools.partial(fc.load_layer, tmp_path, 1, ep_size=3)
    assert_same(load(ep_rank=2)[0], quantized("block").shard(ep_rank=2, ep_size=3))
    with pytest.raises(
        fc.FiCompatError, match=r"lacks 0.safetensors, .*experts.0.gate_proj.weight"
    ):
        load(ep_rank=0)
    with pytest.raises(fc.FiCompatError, match=r"1\.safetensors cannot be read"):
        load(ep_rank=1)
    (tmp_path / "2.safetensors").replace(cut_short)
    with pytest.raises(
        fc.FiCompatError, match=r"1.safetensors has no tensor .*experts.1.gate_proj"
    ):
        load(ep_rank=1)


def test_shards_without_an_index(tmp_path):
    writing.save(tmp_path, *writing.quantized(quantized("block"), "native"), by_expert)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_same(fc.load_layer(tmp_path, 1)[0], quantized("block"))
    (tmp_path / "copy.safetensors").write_bytes((tmp_path / "0.safetensors").read_bytes())
    with pytest.raises(fc.FiCompatError, match=r"in both 0\.safetensors and copy\.safetensors"):
        fc.load_layer(tmp_path, 1)


def test_a_hub_id_is_read_from_the_hub_s_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--some--model", "a" * 40
    saved = writing.quantized(quantized("block"), "native")
    writing.save(repository / "snapshots" / commit, *saved, by_expert)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    assert_same(fc.load_layer("some/model", 1, revision="v2")[0], quantized("block"))
    with pytest.raises(fc.FiCompatError, match="'some/model' is no file or folder here"):
        fc.describe_model("some/model")


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"experts.2.up_proj.weight": None},
            "no tensor model.layers.1.mlp.experts.2.up_proj.weight ",
        ),
        ({"experts.1.down_proj.weight_scale_inv": None}, "experts.1.down_proj.weight_scale_inv"),
        ({"gate.weight": None}, "no tensor model.layers.1.mlp.gate.weight"),
        ({"gate.weight": torch.ones(4, 384)}, "gate.weight is F32 [4, 384]"),
        ({"gate.e_score_correction_bias": ONE}, "qwen3_moe, does not use"),
        ({"experts.1.up_proj.bias": ONE}, "up_proj.bias is not a weight or a scale"),
        ({"experts.1.up_proj.pre_quant_scale": ONE}, "pre_quant_scale is not a weight or a scale"),
        ({"experts.1.up_proj.weight_scale": ONE}, "weight_scale are both there"),
        ({"experts.gate_up_proj": ONE}, "layout is ambiguous"),
        ({"experts.1.up_proj.weight": torch.ones(256, 384)}, "up_proj.weight has dtype F32"),
        ({"experts.1.up_proj.weight_scale_inv": torch.ones(3, 2)}, "has shape [3, 2]"),
    ],
)
def test_a_bad_tensor_is_named(changes, message, tmp_path):
    config, stored = writing.quantized(quantized("block"), "native")
    stored |= {PREFIX + name: tensor for name, tensor in changes.items()}
    writing.save(
        tmp_path, config, {name: each for name, each in stored.items() if each is not None}
    )
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        fc.load_layer(tmp_path, 1)


def test_scales_that_may_lie_either_way_round_are_refused(tmp_path):
    config, stored = writing.quantized(quantized("block"), "modelopt", "transposed")
    name = PREFIX + "experts.gate_up_proj_weight_scale"
    writing.save(tmp_path, config, stored | {name: stored[name].view(3, 3, 1, 4, 1)})
    with pytest.raises(fc.FiCompatError, match="gate_up_proj_weight_scale has shape"):
        fc.load_layer(tmp_path, 1)


def test_fp8_values_that_were_cast_up_are_not_taken_for_the_weights(tmp_path):
    config, stored = writing.quantized(quantized("block"), "native")
    writing.save(tmp_path, config, {name: each.bfloat16() for name, each in stored.items()})
    with pytest.raises(fc.FiCompatError, match="weight_scale_inv lies beside float weights"):
        fc.load_layer(tmp_path, 1)


def test_two_stacks_of_layers_are_ambiguous(tmp_path):
    config, stored = writing.floats(*floats(), "fused")
    writing.save(tmp_path, config, stored | {f"draft.{PREFIX}experts.down_proj": ONE})
    with pytest.raises(fc.FiCompatError, match=r"ambiguous; .* draft\.model"):
        fc.load_layer(tmp_path, 1)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"layer": 0}, "layer is 0, which has no experts"),
        ({}, {"layer": -1}, "layer is -1"),
        ({}, {"format": "blocks"}, "Did you mean 'block'?"),
        ({}, {"format": "per-channel"}, "already quantised as 'block'"),
        ({}, {"device": "gpu"}, "device is 'gpu'"),
        ({}, {"revision": "v2"}, "is local"),
        ({"moe_intermediate_size": 128}, {}, "gate_up_proj has shape [3, 512, 384]"),
        ({"num_hidden_layers": 3}, {"layer": 2}, "no tensor of layer 2's experts"),
    ],
)
def test_bad_calls(settings, arguments, message, tmp_path):
    config, stored = writing.quantized(quantized("block"), "native", "fused")
    writing.save(tmp_path, config | settings, stored)
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        fc.load_layer(tmp_path, **{"layer": 1} | arguments)


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    writing.save(tmp_path, *writing.floats(*floats()))
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(fc.FiCompatError, match="Run: pip install safetensors"):
        fc.load_layer(tmp_path, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["block", "per-tensor", "per-channel"])
def test_ranks_loaded_onto_a_gpu_sum_to_the_whole(format, tmp_path):
    writing.save(tmp_path, *writing.floats(*floats()))
    x, total = problems.activations(33, 384, "cuda") / 16, 0
    for rank in range(3):
        weights, router, gate = fc.load_layer(
            tmp_path, 1, device="cuda", format=format, tp_rank=rank, tp_size=3
        )
        total += fc.fp8_moe(
            x, fc.prepare(weights, router), router_logits=x.float() @ gate.T
        ).float()
    mix, ids = router.select_experts(x.float() @ gate.T)
    expected = oracle.experts(x, *(each.float().cuda() for each in floats()), ids, mix)
    oracle.assert_right(total, expected)
