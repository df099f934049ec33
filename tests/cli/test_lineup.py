"""What every command makes of --model, --format, --tp and --gpu."""

import json
import re

import pytest

from fi_compat.spec import gpus
from tests.rig.releases import release

INT4 = {"quant_method": "gptq", "bits": 4}


@pytest.fixture(params=["report", "diff", "choose", "check"])
def command(request, cli):
    build = release("0.6.7")
    builds = {"diff": (build, build), "choose": (build,)}.get(request.param)
    start = request.param, *(builds or ("--flashinfer", build)), "--gpu", "b200"
    return lambda *flags: cli(*start, *flags)


def test_a_model_that_we_cannot_run_hides_no_other(command, config):
    status, out, err = command("--model", config(quantization_config=INT4), "kimi-k2")
    assert status == 1
    assert "gptq" in out + err
    if out:
        assert "cannot run" in out
        assert re.search("kimi-k2 .* external|0.6.7 .* external", out)


def test_alone_it_is_bad_input(command, config):
    status, out, err = command("--model", config(quantization_config=INT4))
    assert (status, out, "gptq" in err) == (2, "", True)


@pytest.mark.parametrize(
    ("changes", "flags", "limit"),
    [
        ({"num_hidden_layers": 10**9}, (), "4096"),
        ({"num_experts": 10**30}, (), "1048576"),
        ({"hidden_size": 2**20 + 128}, (), "1048576"),
        ({"mlp_only_layers": [0] * 5000}, (), "4096"),
        ({}, ("--tp", 10**30), "4096"),
        ({}, ("--ep", 0), "4096"),
    ],
)
def test_an_absurd_size_gets_one_line_with_the_limit(command, config, changes, flags, limit):
    status, out, err = command("--model", config(**changes), *flags)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert limit in err


def test_a_number_of_thousands_of_digits(command, config):
    path = config(vocab_size=1234567)
    path.write_text(path.read_text().replace("1234567", "9" * 5000))
    status, _, err = command("--model", path)
    assert (status, len(err.splitlines())) == (2, 1)


def test_a_file_without_an_end(cli):
    status, _, err = cli("report", "--model", "/dev/zero")
    assert (status, "at most 256 MiB" in err) == (2, True)


def test_the_format_decides_the_plan(cli):
    def backend(*flags):
        start = "report", "--flashinfer", release("0.4.1"), "--gpu", "b200", "--json"
        return json.loads(cli(*start, "--model", "qwen3-30b-a3b", *flags)[1])["models"][0][
            "backend"
        ]

    assert (backend(), backend("--format", "per-channel")) == ("trtllm", "triton")


def test_an_unknown_format_suggests_the_nearest(command):
    status, _, err = command("--model", "kimi-k2", "--format", "nvpf4")
    assert (status, "Did you mean 'nvfp4'?" in err) == (2, True)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("NVIDIA B200", "sm_100"),
        ("NVIDIA GB200", "sm_100"),
        ("NVIDIA B300 SXM6 AC", "sm_103"),
        ("NVIDIA H100 80GB HBM3", "sm_90"),
        ("NVIDIA H20-3e", "sm_90"),
        ("NVIDIA GH200 480GB", "sm_90"),
        ("NVIDIA A100-SXM4-80GB", "sm_80"),
        ("NVIDIA L40S", "sm_89"),
        ("NVIDIA RTX 6000 Ada Generation", "sm_89"),
        ("NVIDIA RTX A6000", "sm_86"),
        ("NVIDIA GeForce RTX 4090", "sm_89"),
        ("NVIDIA GeForce RTX 5070 Ti", "sm_120"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120"),
        ("NVIDIA GB10", "sm_121"),
        ("Tesla T4", "sm_75"),
    ],
)
def test_gpu_names_as_nvidia_smi_prints_them(name, architecture):
    assert gpus.named(name).architecture == architecture


@pytest.mark.parametrize("name", ["b2000", "NVIDIA B200, NVIDIA H100"])
def test_a_gpu_is_never_guessed(cli, name):
    assert cli("report", "--gpu", name)[0] == 2
