"""Binding an engine's calls to a build. tests/engines has the engines themselves, running."""

import shutil

import pytest
from packaging.version import Version

from fi_compat import features, models
from fi_compat.engines import binding, deployment, engine, history, sglang, source, uses, vllm
from fi_compat.engines.api import SourceApi
from fi_compat.engines.deployment import Deployment
from fi_compat.engines.judging import Judge
from tests.engines import wheels
from tests.rig.matrix import ENGINES, Engine
from tests.rig.releases import release

NEXT = Deployment(frozenset(["attention", "GDN"]), "block", (10, 0))


def _package(folder, name, files):
    for file, text in {"__init__.py": "", **files}.items():
        (folder / name / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / name / file).write_text(text)
    return source.at(name, folder)


def _read(pinned):
    return engine.at(wheels.python_of(pinned))[0]


def _judge(of, build):
    return Judge(of, history.RecordedApi(build), features.recorded(Version(build)))


@pytest.mark.parametrize(
    ("code", "error", "is_survived"),
    [
        ("from flashinfer import f\nf(1, c=2)", None, False),
        ("from flashinfer.inner import g", "ImportError", False),
        ("try:\n import flashinfer.gone\nexcept ImportError:\n pass", "ImportError", True),
        ("try:\n import flashinfer.gone\nexcept ImportError:\n raise", "ImportError", False),
        ("import flashinfer as fi\nfi.gone()", "AttributeError", False),
        ("import flashinfer\nhasattr(flashinfer, 'gone')", "AttributeError", True),
        ("from flashinfer import f as h\nh(1, z=2)", "TypeError", False),
        ("from flashinfer import f\nf(1, 2, 3, 4, 5)", "TypeError", False),
        ("from flashinfer import f\nf(b=2)", "TypeError", False),
        ("from flashinfer import f\nf(1, 2, b=2)", "TypeError", False),
        ("from flashinfer import f\ndef g():\n k = dict(z=1)\n f(1, **k)", "TypeError", False),
        ("from flashinfer import f\ndef g(k):\n f(**k)", None, False),
        ("from flashinfer import f\nf(a, c, d)", binding.MISREAD, False),
        ("from flashinfer import f\nf(b)", None, False),
        ("from flashinfer import Child\nChild.run(z=1)", "TypeError", False),
        ("if TYPE_CHECKING:\n from flashinfer import gone", None, False),
    ],
)
def test_each_kind_of_mismatch(tmp_path, code, error, is_survived):
    inner = "def f(a, b=0, c=0, d=0): ...\nclass Base:\n def run(self): ...\nclass Child(Base): ..."
    build = _package(
        tmp_path, "flashinfer", {"__init__.py": "from .inner import *", "inner.py": inner}
    )
    asked = uses.uses_at(_package(tmp_path, "vllm", {"a.py": code}), uses.Place("a.py"))
    found = binding.mismatches(asked, SourceApi(build))
    assert [(each.error, each.is_survived) for each in found] == [(error, is_survived)] * bool(
        error
    )


def test_a_module_that_an_older_python_cannot_import():
    def least(version):
        return SourceApi(source.at("flashinfer", release(version))).least_python("flashinfer.comm")

    assert [least("0.6.15"), least("0.6.16"), least("0.6.18")] == [None, (3, 12), None]


@pytest.mark.parametrize("pinned", ENGINES, ids=str)
def test_each_engine_fits_the_build_that_it_pins(pinned):
    """This also fails if history.json lacks a name: run python -m tests.engines.record_history."""
    read = _read(pinned)
    findings = map(_judge(read, read.pinned_flashinfer).finding, read.decisions)
    assert {each.decision.part: each.reason for each in findings if each.mismatches} == {}


@pytest.mark.parametrize("pinned", ENGINES, ids=str)
def test_the_built_in_models_start_on_every_release(pinned):
    read, refused = _read(pinned), set()
    for build in history.releases():
        judge = _judge(read, build)
        for name in ("qwen3-30b-a3b", "qwen3-next-80b", "deepseek-v3", "llama4-scout"):
            architecture, layers = deployment.built_in(name)
            for capability in ((9, 0), (10, 0)):
                format = models.named(name).format.name
                served = Deployment(layers, format, capability, 8, True, {}, architecture)
                refused |= {each.refusal(served) for each in judge.findings(served)}
    assert refused == {None}


@pytest.mark.parametrize(
    ("decision", "build", "error", "works_on"),
    [
        (vllm.SAMPLER, "0.7.0", "ImportError", "0.7.1"),
        (vllm.GDN_PREFILL, "0.5.3", "ImportError", "0.7.3"),
        (vllm.GDN_PREFILL, "0.7.2", "TypeError", "0.7.3"),
        (vllm.ALL_REDUCE_FUSION, "0.6.10", None, "0.6.12"),
        (vllm.ALL_REDUCE_FUSION, "0.6.11", "TypeError", "0.6.12"),
        (vllm.ATTENTION, "0.6.18", None, "0.7.1"),
    ],
)
def test_the_newest_vllm(decision, build, error, works_on):
    finding = _judge(_read(Engine("vllm", "0.36.0")), build).finding(decision)
    assert (finding.failure, finding.works_on) == (error, works_on)


@pytest.mark.parametrize(
    ("build", "works_on"), [("0.6.15", "0.6.16"), ("0.6.17", "0.6.18"), ("0.6.18", None)]
)
def test_sglang_is_kept_from_the_mxfp4_kernel_that_races(build, works_on):
    judge = _judge(_read(Engine("sglang", "1.0.1")), build)
    assert not judge.finding(sglang.CUTLASS_MXFP4_MOE).mismatches
    finding = judge.finding(sglang.CUTLASS_MXFP4_MOE_ON_HOPPER)
    assert (finding.failure and finding.works_on) == works_on
    assert not works_on or "marlin, because FlashInfer" in finding.line()


def test_an_old_engine_is_told_of_the_last_build_that_fits():
    finding = _judge(_read(Engine("vllm", "0.11.2")), "0.6.3").finding(vllm.WRAPPED_ATTENTION)
    assert finding.failure == binding.MISREAD
    assert finding.line().endswith("It is not needed up to FlashInfer 0.5.2.")


def test_a_decision_that_has_moved_stops_the_start_only_where_it_does_not_bind(tmp_path):
    real = wheels.python_of(Engine("vllm", "0.36.0")) / "vllm"
    _package(tmp_path, "vllm", {})
    shutil.copy(real / vllm.GDN_PREFILL.places[0].file, tmp_path / "vllm/moved.py")
    (moved,) = engine.at(tmp_path)
    (old,), (new,) = (_judge(moved, build).findings(NEXT) for build in ("0.6.3", "0.7.8"))
    assert "cannot find where vLLM of unknown version decides on GDN prefill" in old.refusal(NEXT)
    assert "start with --gdn-prefill-backend triton, or install FlashInfer 0.7.3" in old.refusal(
        NEXT
    )
    assert new.refusal(NEXT) is None


def test_a_named_choice_matters_only_to_a_model_that_has_that_layer():
    judge = _judge(_read(Engine("vllm", "0.36.0")), "0.6.3")
    for layers, count in ((NEXT.layers, 1), (frozenset(["attention"]), 0)):
        named = Deployment(
            layers, "block", (9, 0), settings={"--gdn-prefill-backend": "flashinfer"}
        )
        assert sum(bool(each.refusal(named)) for each in judge.findings(named)) == count
