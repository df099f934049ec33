"""`--engine`. tests/engines holds its verdicts to real servers."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fi_compat.engines import history
from tests.cli import local_index
from tests.engines import wheels
from tests.rig.matrix import Engine
from tests.rig.releases import release

NEXT = "--model", "qwen3-next-80b", "--gpu", "b200"


@pytest.fixture(scope="module")
def vllm():
    return wheels.python_of(Engine("vllm", "0.36.0"))


def _parts(verdict):
    return {row["part"]: row["with_plug_in"] for row in verdict["models"][0]["parts"]}


def test_check_shows_each_part_and_what_it_left_out(cli, vllm):
    status, out, _ = cli(
        "check", "--engine", vllm, "--flashinfer", release("0.6.11"), *NEXT, "--tp", 2
    )
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert rows[0].startswith("vLLM 0.36.0 on FlashInfer 0.6.11 runs, with 3 fallbacks that")
    assert "GDN prefill TypeError Triton 0.7.3" in rows
    assert "all-reduce fusion TypeError not fused 0.6.12" in rows
    assert "attention FLASH_ATTN FLASH_ATTN 0.7.1" in rows
    assert "Not checked" in rows


@pytest.mark.parametrize("command", ["check", "report"])
def test_a_variable_that_names_what_the_build_lacks_is_a_finding(cli, vllm, monkeypatch, command):
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "1")
    status, out, err = cli(command, "--engine", vllm, "--flashinfer", release("0.6.3"), *NEXT)
    said = " ".join((out + err).split())
    assert status == 1
    assert "does not start" in said
    assert "VLLM_USE_FLASHINFER_SAMPLER=1 asks for FlashInfer's sampler" in said


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FI_COMPAT_PLUGIN", "rebnd", "Did you mean 'rebind'?"),
        ("VLLM_PLUGINS", "other", "keeps vLLM 0.36.0 from loading the plug-in"),
        ("VLLM_PLUGINS", "other,fi_compat", None),
        ("FI_COMPAT_PLUGIN", "backend", None),
    ],
)
def test_what_keeps_the_plug_in_from_its_work(cli, vllm, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    status, _, err = cli("check", "--engine", vllm, "--flashinfer", release("0.4.1"), *NEXT)
    assert status == bool(message)
    assert message in err if message else not err


def test_an_installed_engine_is_judged_and_nothing_is_imported(vllm):
    program = (
        "import sys; from fi_compat.cli import main; main(sys.argv[1:]);"
        "assert not {'vllm', 'flashinfer', 'torch'} & set(sys.modules)"
    )

    def engines(*options):
        arguments = "report", "--json", "--flashinfer", release("0.4.1"), *NEXT, *options
        environment = os.environ | {"PYTHONPATH": str(vllm)}
        printed = subprocess.check_output(
            [sys.executable, "-c", program, *arguments], env=environment
        )
        return json.loads(printed)["engines"]

    (verdict,) = engines()
    assert (verdict["runs"], verdict["runs_without_plug_in"]) == (True, False)
    assert engines("--engine", "vllm") == engines("--engine", "vllm==0.36.0") == [verdict]
    assert engines("--engine", "none") == []


def test_a_release_is_downloaded_once_as_a_wheel(cli, vllm, tmp_path, monkeypatch):
    wheel = tmp_path / "vllm-0.36.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for pattern in ("*.dist-info/[MW]*", "vllm/*.py", "vllm/**/qwen_gdn_linear_attn.py"):
            for path in vllm.glob(pattern):
                archive.write(path, path.relative_to(vllm))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))

    def verdict(named):
        _, out, _ = cli(
            "report", "--json", "--engine", named, "--flashinfer", release("0.6.3"), *NEXT
        )
        return json.loads(out)["engines"][0]

    of_the_file = verdict(wheel)
    assert _parts(of_the_file)["GDN prefill"] == "Triton"
    assert verdict("vllm==0.36.0") == of_the_file
    os.truncate(next((tmp_path / "cache").glob("engines/*")), 1000)
    assert verdict("vllm==0.36.0") == of_the_file
    wheel.unlink()
    assert verdict("vLLM == 0.36.0") == of_the_file
    status, _, err = cli("report", "--engine", "vllm==0.1.99", *NEXT)
    assert status == 2
    assert "pip cannot download a wheel of vllm 0.1.99" in err


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ("vlm", "Did you mean 'vllm'?"),
        ("", "is no engine"),
        ("sglang", "sglang is not installed for"),
        ("vllm==--upgrade", "'--upgrade' is not a version"),
        (os.path.dirname(__file__), "holds neither vLLM nor SGLang"),
        (__file__, "cannot be read as a folder, wheel or sdist"),
    ],
)
def test_a_bad_engine_is_refused(cli, named, message):
    status, out, err = cli("report", f"--engine={named}", *NEXT)
    assert (status, out) == (2, "")
    assert message in err


def test_a_saved_report_is_judged_by_the_record_or_not_at_all(cli, vllm, tmp_path):
    report = json.loads(
        cli("report", "--json", "--engine", vllm, "--flashinfer", release("0.6.3"), *NEXT)[1]
    )
    saved = tmp_path / "saved.json"
    report["flashinfer"]["location"] = str(release("0.7.8"))  # It has been upgraded since.
    saved.write_text(json.dumps(report))
    again = json.loads(cli("report", "--json", "--engine", vllm, "--flashinfer", saved, *NEXT)[1])
    assert again["engines"] == report["engines"]

    report["flashinfer"] |= {"version": "0.6.3.dev20260210", "kind": "nightly"}
    assert report["flashinfer"]["version"] not in history.releases()
    saved.write_text(json.dumps(report))
    status, _, err = cli("check", "--engine", vllm, "--flashinfer", saved, *NEXT)
    assert status == 1
    assert "cannot be judged: the build's source is not at hand" in err


def test_a_name_outside_the_record_is_looked_up_in_the_wheel(cli, vllm, tmp_path, monkeypatch):
    def judged(build):
        out = cli("report", "--json", "--engine", vllm, "--flashinfer", build, *NEXT)[1]
        return json.loads(out)["engines"][0]

    monkeypatch.setitem(history._record(), "parameters", {})
    expected = judged(release("0.6.3"))
    made = shutil.make_archive(tmp_path / "made", "zip", _python_of(release("0.6.3"), tmp_path))
    with local_index.as_the_only_index(monkeypatch, tmp_path) as index:
        index.files["flashinfer_python-0.6.3-py3-none-any.whl"] = Path(made).read_bytes()
        assert expected["runs"]
        assert judged("0.6.3") == expected
        assert judged("0.4.1")["runs"] is None  # It has no wheel.


def _python_of(build, folder):
    """A copy of an unpacked build, less the bulk that no signature is read from."""
    bulk = shutil.ignore_patterns("cutlass", "spdlog", "include", "nv_internal", "__pycache__")
    return shutil.copytree(build, folder / "python", ignore=bulk)


def test_diff_counts_a_part_that_leaves_flashinfer(cli, vllm):
    def worse(*options):
        builds = release("0.7.8"), release("0.6.18")
        status, out, _ = cli("diff", *builds, *NEXT, "--json", *options)
        return status, [each for each in json.loads(out)["models"][0]["worse"] if "vLLM" in each]

    assert worse("--engine", "none")[1] == []
    status, reasons = worse("--engine", vllm)
    assert status == 1
    assert len(reasons) == 3
    assert reasons[1].startswith(
        "vLLM 0.36.0's GDN prefill goes from FlashInfer to Triton, because"
    )


def test_choose_passes_over_a_build_on_which_the_engine_does_not_start(cli, vllm, monkeypatch):
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "1")

    def chosen(*versions):
        status, out, _ = cli("choose", *map(release, versions), *NEXT, "--json", "--engine", vllm)
        return status, json.loads(out)["recommended"]

    assert chosen("0.6.3", "0.6.18") == (1, None)
    assert chosen("0.6.18", "0.7.8") == (0, "0.7.8")


_ROUTING = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
_LING = {"model_type": "bailing_hybrid", "num_hidden_layers": 2, **_ROUTING}
_LING |= {"expert_swiglu_limit_list": [0, 4]}
_OWN, _WRONG = "the engine's own", "wrong, with no error"


@pytest.mark.parametrize(
    ("engine", "format", "without", "with_plug_in"),
    [
        ("vllm==0.36.0", "block", _OWN, _OWN),
        ("vllm==0.36.0", "mxfp4", _OWN, _OWN),
        ("vllm==0.36.0", "nvfp4", "FlashInfer", "trtllm"),
        ("sglang==1.0.1", "block", "FlashInfer", "trtllm"),
        ("sglang==1.0.1", "mxfp4", _WRONG, "trtllm"),
        ("sglang==1.0.1", "per-tensor", _WRONG, "trtllm"),
    ],
)
def test_a_capped_layer_has_a_verdict_of_its_own(
    cli, config, engine, format, without, with_plug_in
):
    options = "--engine", wheels.python_of(Engine(*engine.split("=="))), "--format", format
    options += "--flashinfer", release("0.7.8"), "--gpu", "b200", "--model", config(**_LING)
    (verdict,) = json.loads(cli("report", "--json", *options)[1])["engines"]
    plain, capped = (
        row for each in verdict["models"] for row in each["parts"] if row["part"] == "MoE"
    )
    assert (plain["without"], plain["with_plug_in"].split()[0]) == ("FlashInfer", "trtllm")
    assert capped["without"] == without
    assert capped["with_plug_in"].startswith(with_plug_in)


@pytest.mark.parametrize(
    ("engine", "part", "with_plug_in"),
    [("vllm==0.36.0", "CUTLASS MoE", "FlashInfer"), ("sglang==1.0.1", "MoE", "triton")],
)
def test_a_per_tensor_clamp_is_not_for_the_trtllm_kernel(cli, config, engine, part, with_plug_in):
    model = config(model_type="glm5_next", swiglu_limit=10, **_ROUTING)
    options = "--engine", wheels.python_of(Engine(*engine.split("=="))), "--format", "per-tensor"
    options += "--flashinfer", release("0.7.8"), "--gpu", "b200", "--model", model
    (verdict,) = json.loads(cli("report", "--json", *options)[1])["engines"]
    of_moe = {name: each for name, each in _parts(verdict).items() if name.endswith("MoE")}
    assert of_moe == {part: with_plug_in}
