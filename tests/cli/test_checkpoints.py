"""`check` on a checkpoint's folder must say what `load_layer` then does."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch

import fi_compat as fc
from tests.checkpoints import writing
from tests.rig.releases import release

LAST = "model.layers.2.mlp."
DOWN = f"{LAST}experts.3.down_proj."


def two_layers(format="block"):
    """A config and its tensors. Only the last expert of the last layer is ever damaged."""
    generator = torch.Generator().manual_seed(0)
    matrices = (torch.randn(4, *shape, generator=generator) for shape in ((256, 512), (512, 128)))
    if format == "floats":
        config, stored = writing.floats(*matrices)
    elif format == "block":
        config, stored = writing.quantized(fc.BlockFp8Weights.quantize(*matrices), "native")
    else:
        weights = fc.Nvfp4Weights.quantize(*matrices, sample=torch.ones(4, 512))
        weights = dataclasses.replace(weights, input_scale=weights.input_scale.expand(4))
        config, stored = writing.quantized(weights, "modelopt")
    stored |= {name.replace(writing.PREFIX, LAST): each.clone() for name, each in stored.items()}
    return config | {"num_hidden_layers": 3}, stored


def save(folder, config, stored):
    return writing.save(folder, config, stored, lambda name: f"{name.split('.')[2]}.safetensors")


@pytest.fixture
def check(cli):
    def run(folder, *flags, command="check"):
        return cli(
            command, "--model", folder, "--flashinfer", release("0.7.8"), "--gpu", "b200", *flags
        )

    return run


def assert_refused_alike(check, folder):
    with pytest.raises(fc.InputError) as refusal:
        fc.load_layer(folder, 2)
    status, _, err = check(folder)
    assert status != 0
    # Of a lost shard, each names the first tensor that it wanted.
    assert str(refusal.value).partition(", which holds")[0] in err


@pytest.mark.parametrize("format", ["block", "nvfp4", "floats"])
def test_a_sound_folder_passes_in_silence(check, tmp_path, format):
    assert check(save(tmp_path, *two_layers(format)), "--require", "trtllm") == (0, "", "")


@pytest.mark.parametrize(
    ("format", "name", "change"),
    [
        ("block", f"{DOWN}weight", None),
        ("block", f"{DOWN}weight", lambda t: t[:256]),
        ("block", f"{DOWN}weight", lambda t: t.bfloat16()),
        ("block", f"{DOWN}weight_scale_inv", None),
        ("block", f"{DOWN}weight_scale_inv", lambda t: t.T.contiguous()),
        ("block", f"{DOWN}weight_scale_inv", lambda t: t.int()),
        ("block", f"{DOWN}bias", lambda t: torch.ones(512)),
        ("block", f"{LAST}gate.weight", None),
        ("block", f"{LAST}gate.weight", lambda t: t[:2]),
        ("block", f"{LAST}gate.e_score_correction_bias", lambda t: torch.ones(4)),
        ("floats", f"{DOWN}weight_scale", lambda t: torch.ones(1)),
        ("nvfp4", f"{DOWN}weight_scale_2", None),
        ("nvfp4", f"{DOWN}input_scale", None),
        ("nvfp4", f"{DOWN}input_scale", lambda t: torch.ones(3)),
    ],
)
def test_a_tensor_that_disagrees_with_the_config(check, tmp_path, format, name, change):
    config, stored = two_layers(format)
    old = stored.pop(name, None)
    assert_refused_alike(
        check, save(tmp_path, config, stored | ({name: change(old)} if change else {}))
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda shard: shard.unlink(),
        lambda shard: shard.write_bytes(shard.read_bytes()[:-1]),
        lambda shard: shard.write_text("version 1 of a Git LFS pointer"),
        lambda shard: shard.write_bytes(shard.with_stem("1").read_bytes()),
        lambda shard: shard.with_name("model.safetensors.index.json").write_text("{"),
    ],
)
def test_a_damaged_shard_or_index(check, tmp_path, damage):
    damage(save(tmp_path, *two_layers()) / "2.safetensors")
    with pytest.raises(fc.InputError) as refusal:
        fc.load_layer(tmp_path, 2)
    status, _, err = check(tmp_path)
    assert (status, err.count("\n")) == (1, 1)
    assert err.split()[:3] == str(refusal.value).split()[:3]
    status, out, _ = check(tmp_path, "--json", command="report")
    assert (status, json.loads(out)["checkpoint_problems"]) == (1, [err.strip()])


def test_the_side_file_that_holds_the_format_must_be_there(check, tmp_path):
    config, stored = two_layers("nvfp4")
    side = json.dumps({"quantization": config.pop("quantization_config")})
    assert_refused_alike(check, save(tmp_path, config, stored))
    (tmp_path / "hf_quant_config.json").write_text(side)
    assert check(tmp_path) == (0, "", "")


def test_a_layer_that_the_config_promises_must_be_there(check, tmp_path):
    config, stored = two_layers()
    kept = {name: each for name, each in stored.items() if not name.startswith(LAST)}
    assert_refused_alike(check, save(tmp_path, config, kept))


def test_a_silent_expert_needs_no_input_scale(check, tmp_path):
    config, stored = two_layers("nvfp4")
    del stored[f"{DOWN}input_scale"]
    stored[f"{DOWN}weight"].zero_()
    assert fc.load_layer(save(tmp_path, config, stored), 2)[0].input_scale is not None
    assert check(tmp_path, "--require", "trtllm") == (0, "", "")


def test_each_layer_is_planned_as_its_tensors_are(check, tmp_path):
    """Without its input scales, a layer of NVFP4 cannot run on FlashInfer."""
    config, stored = two_layers("nvfp4")
    kept = {n: t for n, t in stored.items() if not (n.startswith(LAST) and "input_scale" in n)}
    status, _, err = check(save(tmp_path, config, kept), "--require", "trtllm")
    assert (status, "(weight-only NVFP4 layers) cannot run on trtllm" in err) == (1, True)

    floats = {name: each for name, each in two_layers("floats")[1].items() if name.startswith(LAST)}
    folder = save(tmp_path, config, {n: t for n, t in kept.items() if LAST not in n} | floats)
    printed = json.loads(check(folder, "--json", command="report")[1])
    assert [model["format"] for model in printed["models"]] == ["nvfp4", "block"]
    assert isinstance(fc.load_layer(folder, 2)[0], fc.BlockFp8Weights)


def test_a_folder_without_weights_passes_and_says_what_was_judged(check, config):
    status, _, err = check(config().parent)
    assert (status, "only its config is judged" in err) == (0, True)


def test_reading_the_headers_imports_no_torch(tmp_path):
    code = "import sys; from fi_compat.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    flags = "--model", save(tmp_path, *two_layers()), "--flashinfer", release("0.7.8")
    done = subprocess.run([sys.executable, "-c", code, "check", "--gpu", "b200", *flags])
    assert done.returncode == 0
