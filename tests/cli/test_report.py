import json
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import fi_compat as fc
from fi_compat import models
from fi_compat.cli import main
from fi_compat.plan import choose
from fi_compat.spec import gpus
from tests.cli.samples import assert_same_keys, sample
from tests.rig.releases import release
from tests.support.builds import copy_of, stamped

SAMPLE = json.loads(sample("schema_1").read_text())


def report(capsys, *arguments):
    status = main(["report", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_json_keeps_every_key_of_schema_1(capsys):
    arguments = "--flashinfer", release("0.4.1"), "--gpu", "b200", "--model", "qwen3-next-80b"
    status, out, _ = report(capsys, *arguments, "--json")
    printed = json.loads(out)
    assert (status, printed["schema"], printed["problems"]) == (0, 1, [])
    (model,) = printed["models"]
    assert (model["backend"], model["routing"]) == ("trtllm", "external")
    assert_same_keys(SAMPLE, printed)


def test_a_saved_report_still_opens():
    build = fc.Features.from_dict(SAMPLE["flashinfer"])
    plan = choose(build, gpus.named("b200"), models.named("qwen3-next-80b"))
    assert (build.version, plan.backend, plan.routing) == ("0.4.1", "trtllm", "external")


def test_text_fits_the_terminal_and_has_every_objection(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = report(capsys, "--flashinfer", release("0.4.1"), "--gpu", "a100")
    assert status == 1
    assert all(len(line) <= 80 for line in out.splitlines() if "/" not in line)
    for part in (*models.MODELS, "A100 is sm_80", "at most 128 experts", "reference: too slow"):
        assert part in " ".join(out.split())


def test_tp_and_ep_plan_one_rank_s_share(capsys):
    arguments = (
        "--flashinfer",
        release("0.4.1"),
        "--gpu",
        "b200",
        "--model",
        "qwen3-next-80b",
        "--json",
    )
    whole, share = (
        json.loads(report(capsys, *arguments, *ranks)[1])["models"][0]
        for ranks in ((), ("--tp", 4, "--ep", 8))
    )
    assert (share["local_experts"], share["intermediate"]) == (64, 128)
    assert "expert-slices" in str(whole["workarounds"])
    assert "expert-slices" not in str(share["workarounds"])


def test_a_config_file_or_its_folder_is_a_model(capsys, tmp_path):
    config = {"model_type": "qwen3_moe", "num_experts": 160, "num_experts_per_tok": 8}
    sizes = {"hidden_size": 6144, "moe_intermediate_size": 2560, "norm_topk_prob": True}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    names = "qwen3-coder-480b", tmp_path, tmp_path / "config.json"
    arguments = "--flashinfer", release("0.6.6"), "--gpu", "b200", "--json", "--model", *names
    by_name, *by_path = json.loads(report(capsys, *arguments)[1])["models"]
    assert by_path == [by_name | {"name": str(name)} for name in names[1:]]


def test_a_broken_build_is_a_finding(capsys, tmp_path):
    folder = copy_of("0.6.3", tmp_path, lambda name, text: None if "core" in name else text)
    status, out, _ = report(capsys, "--flashinfer", folder, "--gpu", "b200")
    assert (status, "Problem" in out) == (1, True)


def test_text_from_a_file_cannot_steer_the_terminal(capsys, tmp_path):
    folder = copy_of("0.6.3", tmp_path, stamped("\x1b[2J"))
    assert "\\x1b[2J" in report(capsys, "--flashinfer", folder, "--gpu", "b200")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "b20"], "Did you mean 'b200'?"),
        (["--model", "qwen3-next"], "Did you mean 'qwen3-next-80b'?"),
        (["--ep", 32], "llama4-scout with --tp 1 --ep 32"),
        (["--flashinfer", "no/such/folder"], "does not exist"),
        (["--flashinfer", Path(__file__).parent], "holds no FlashInfer"),
        (["--flashinfer", __file__], "cannot be read as a folder, wheel or sdist"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(capsys, arguments, message):
    status, out, err = report(capsys, "--gpu", "b200", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_naming_the_gpu_avoids_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fi_compat", "report", "--gpu", "b200"]
    done = subprocess.run(
        [*command, "--flashinfer", release("0.7.8")], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "fi_compat.plan" in imported) == (0, True)
    assert not imported & {"torch", "flashinfer"}


def test_markdown_has_a_row_for_each_model(capsys):
    out = report(capsys, "--flashinfer", release("0.4.1"), "--gpu", "b200", "--markdown")[1]
    html = MarkdownIt("commonmark").enable("table").render(out)
    assert all(f"<td>{name}</td>" in html for name in models.MODELS)


@pytest.mark.parametrize("style", [(), ("--markdown",), ("--json",)])
def test_a_path_that_stdout_cannot_encode_is_spelt_out(config, tmp_path, monkeypatch, style):
    path = config().rename(tmp_path / "模.json")
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    arguments = "report", "--flashinfer", release("0.7.8"), "--gpu", "b200", "--model", path, *style
    assert rb"\u6a21.json" in subprocess.check_output(
        [sys.executable, "-m", "fi_compat", *arguments]
    )
