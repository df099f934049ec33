"""`verify` with its real worker: on the CPU, on real releases inside the rig, and on a GPU."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from docs import picture
from fi_compat import models
from tests.cli.samples import assert_same_keys, sample
from tests.rig.matrix import ROOT
from tests.support.builds import features_of

BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
QWEN = {"model_type": "qwen3_moe", "num_experts_per_tok": 2, "norm_topk_prob": True}
DEEPSEEK = QWEN | {
    "model_type": "deepseek_v3",
    "n_group": 4,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
LLAMA4 = {"model_type": "llama4", "num_experts_per_tok": 1}


@pytest.fixture
def config(tmp_path):
    def write(name, family, experts, quantization=BLOCK, hidden=128, inner=128):
        sizes = {"num_experts": experts, "hidden_size": hidden}
        sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), inner)
        rest = {"num_hidden_layers": 2, "quantization_config": quantization}
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(family | sizes | rest))
        return name

    return write


@pytest.fixture
def checkpoint(config, tmp_path):
    """Layer 0 of a bf16 model has live experts, and layer 1 has dead ones."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp"
        tensors[f"{prefix}.gate.weight"] = torch.zeros(8, 128)
        for name in (f"{e}.{part}_proj" for e in range(8) for part in ("gate", "up", "down")):
            values = torch.randn(128, 128, generator=generator) * 0.1 * (1 - layer)
            tensors[f"{prefix}.experts.{name}.weight"] = values.bfloat16()
    save_file(tensors, tmp_path / config("trained", QWEN, 8, None) / "model.safetensors")
    return "trained"


@pytest.fixture
def verify(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if sys.dont_write_bytecode and not Path(torch.__cached__).exists():
        # Otherwise every worker compiles torch's source again.
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path.parent / "bytecode"))

    def run(*arguments, rig=None, plant="", gpu=False):
        if not gpu:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        if rig:
            path = Path(__file__).with_name("rigged"), ROOT, ROOT / "src", os.getenv("PYTHONPATH")
            monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, path))))
            monkeypatch.setenv("RIG", f"{rig} {'hopper' if gpu else 'python'}")
            monkeypatch.setenv("PLANT", plant)
        status, out, err = cli("verify", *arguments)
        assert not err
        return status, json.loads(out) if "--json" in arguments else out

    return run


def verdicts(printed):
    return {
        model["name"]: " ".join(row["verdict"] for row in model["rows"])
        for model in printed["models"]
    }


def test_with_only_the_reference_it_says_so_and_does_not_pass(verify):
    status, out = verify("--model", "deepseek-v3", "--direct")
    assert status == 1
    assert out.endswith("FAILED: only the reference can run here, so nothing was verified.\n")


def test_a_real_release_passes_on_every_rank_where_the_direct_call_is_wrong(
    verify, config, checkpoint
):
    llama = config("llama", LLAMA4, 8, STATIC, 512, 256)
    names = config("deepseek", DEEPSEEK, 16), llama, checkpoint
    flags = "--tp", 2, "--ep", 2, "--tokens", 24, "--direct", "--json"
    status, printed = verify("--model", *names, *flags, rig="0.4.1")
    assert (status, printed["passed"]) == (0, True)
    # The rows are trtllm native, trtllm external, triton and direct.
    assert verdicts(printed) == {
        "deepseek": "unusable ok unusable wrong",
        "llama": "unusable ok unusable ok",
        "trained": "ok ok unusable wrong",
    }
    drop_in = [model["drop_in"] for model in printed["models"]]
    assert [(row["backend"], row["routing"], row["verdict"]) for row in drop_in] == [
        ("trtllm", "external", "ok"),
        ("trtllm", "external", "ok"),
        ("trtllm", "native", "ok"),
    ]
    assert [model["layer"] for model in printed["models"]] == [None, None, 0]
    cases = printed["models"][0]["rows"][1]["cases"]
    assert len({(case["tp_rank"], case["ep_rank"]) for case in cases}) == 4
    assert 0.01 < max(case["error"] for case in cases) <= 0.08
    assert_same_keys(json.loads(sample("verify_schema_1").read_text()), printed)

    specs = [spec for name in names for spec in models.resolve(name).values()]
    drawn = [picture.direct(features_of("0.4.1"), spec) for spec in specs]
    assert drawn == ["wrong", "rare", "wrong"]


def test_layers_with_a_cap_after_silu_are_verified_too(verify, config):
    family = QWEN | {"model_type": "step3p5", "routed_scaling_factor": 3, "swiglu_limits": [0, 7]}
    flags = "--model", config("step", family, 8, STATIC), "--tokens", 2, "--json"
    status, printed = verify(*flags, rig="0.7.8")
    names = "step", "step (SwiGLUStep layers)"
    assert verdicts(printed) == dict.fromkeys(names, "unusable ok unusable")
    assert status == 0


def test_a_defect_that_a_named_routing_keeps_fails_the_run(verify, config):
    flags = "--model", config("next", QWEN | {"num_experts_per_tok": 10}, 512), "--tokens", 2
    status, printed = verify(*flags, "--require", "native", "--json", rig="0.5.3")
    (model,) = printed["models"]
    assert (status, printed["failures"]) == (1, ["trtllm native: wrong"])
    kept = {name: row["verdict"] for name, row in model["rows"][0]["defects"].items()}
    assert kept == {"last-experts-capped": "wrong", "logits-rounded": "wrong"}
    # The default's ways meet the same input, and are right.
    for row in (model["rows"][1], model["drop_in"]):
        assert {"the last experts", "near ties in fp32"} <= {each["input"] for each in row["cases"]}
        assert (row["verdict"], row["defects"]) == ("ok", {})


def test_a_drop_in_that_is_wrong_or_refused_fails_the_run(verify, config, monkeypatch):
    monkeypatch.setenv("FI_COMPAT_SELF_CHECK", "0")
    names = config("wrong", QWEN, 28), config("static", QWEN, 8, STATIC)
    status, printed = verify(
        "--model", *names, "--tokens", 2, "--json", rig="0.5.2", plant="wrong=28"
    )
    wrong, static = (model["drop_in"] for model in printed["models"])
    assert (status, wrong["verdict"], static["verdict"]) == (1, "wrong", "error")
    assert verdicts(printed)["static"] == "ok ok unusable"
    assert "drop-in: error [static]" in printed["failures"]


def every_format(config):
    def modelopt(algorithm):
        return {"quant_method": "modelopt", "quant_algo": algorithm}

    oss = {"model_type": "gpt_oss", "num_experts_per_tok": 2}
    return (
        *(config(each, QWEN, 8, modelopt(each), 512) for each in ("nvfp4", "mxfp8")),
        config("channel", QWEN, 8, modelopt("fp8_per_channel_per_token")),
        config("static", QWEN, 8, STATIC),
        config("padded", oss | {"swiglu_limit": 7.0}, 8, {"quant_method": "mxfp4"}, 160),
    )


def test_the_drop_in_is_called_rightly_in_every_format(verify, config):
    flags = "--model", *every_format(config), "--tokens", 2, "--json"
    status, printed = verify(*flags, rig="0.7.8")
    rows = [model["drop_in"] for model in printed["models"]]
    assert [(row["backend"], row["verdict"], row["details"]) for row in rows] == [
        ("trtllm", "ok", [])
    ] * 5
    assert status == 0


def test_autotuning_comes_first_and_every_tile_is_checked(verify, config):
    """The planted defect shows only once the tuner has run."""
    flags = "--model", config("small", QWEN, 20), "--tokens", 2, "--autotune", "--json"
    status, printed = verify(*flags, rig="0.7.8", plant="tuned=20")
    native, external, _ = printed["models"][0]["rows"]
    assert (status, native["verdict"], external["verdict"]) == (1, "wrong", "ok")
    assert {100, 200, 400, 800, 4096} <= {case["tokens"] for case in external["cases"]}


def test_each_planted_defect_is_one_row_and_the_run_goes_on(verify, config, checkpoint):
    names = config("crash", QWEN, 20), config("wrong", QWEN, 28), config("raise", QWEN, 36)
    flags = "--checkpoint", checkpoint, "--layer", 1, "--tokens", 48
    status, out = verify("--model", *names, *flags, rig="0.5.3", plant="crash=20 wrong=28 raise=36")
    table = [line.split() for line in out.split("\n\n")[1].splitlines()[1:]]
    assert status == 1
    assert [row[-1] for row in table] == [
        # trtllm native, trtllm external, and the drop-in, whose self-check falls back if it lives.
        *("crash", "ok", "crash"),
        *("wrong", "ok", "ok"),
        *("error", "ok", "ok"),
        *("error", "error", "error"),
    ]
    said = " ".join(out.split())
    assert "at 48 tokens: the process ended (Segmentation fault)" in said
    assert "RuntimeError: planted" in said
    assert "the reference gives only zeros" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model trained --layer 7", "Its MoE layers are: 0, 1."),
        ("--model kimi-k2 --layer 3", "no checkpoint is"),
        ("--model kimi", "Did you mean 'kimi-k2'?"),
        ("--model llama4-scout --ep 32", "at most the 16 experts"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(cli, verify, checkpoint, flags, message):
    status, out, err = cli("verify", *flags.split())
    assert (status, out, err.count("\n"), message in err) == (2, "", 1, True)


@pytest.mark.gpu
def test_triton_passes_on_this_gpu(verify):
    status, printed = verify("--model", "qwen3-30b-a3b", "--tp", 4, "--json", gpu=True)
    assert (status, printed["models"][0]["rows"][2]["verdict"]) == (0, "ok")


@pytest.mark.gpu
def test_the_drop_in_passes_on_triton_in_every_format(verify, config):
    names = *every_format(config), config("block", DEEPSEEK, 16), config("llama", LLAMA4, 8, STATIC)
    status, printed = verify("--model", *names, "--tokens", 8, "--json", gpu=True)
    rows = [model["drop_in"] for model in printed["models"]]
    assert [(row["backend"], row["verdict"], row["details"]) for row in rows] == [
        ("triton", "ok", [])
    ] * 7
    assert status == 0


@pytest.mark.gpu
def test_flashinfer_s_kernels_pass_on_hopper_and_planted_defects_fail(verify, config):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the rig's hopper level needs an H100 or H200")
    names = config("sound", DEEPSEEK, 16), config("crash", QWEN, 20), config("wrong", QWEN, 28)
    flags = "--model", *names, "--tokens", 8, "--json"
    status, printed = verify(*flags, rig="0.7.8", plant="crash=20 wrong=28", gpu=True)
    assert status == 1
    assert verdicts(printed) == {
        "sound": "unusable ok ok",
        "crash": "crash ok ok",
        "wrong": "wrong ok ok",
    }
    assert [model["drop_in"]["verdict"] for model in printed["models"]] == ["ok", "crash", "ok"]
