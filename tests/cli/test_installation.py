"""Installation problems, around real builds' own loaders and metadata."""

import pytest

from fi_compat.probing import files, installation
from tests.builds import copy_of

JIT, PROVIDER = "flashinfer_jit_cache", "flashinfer_jit_cache_sm100a"


@pytest.fixture
def problems(tmp_path, monkeypatch):
    """The problems of a build in use, with a compiler on the PATH and these packages beside it."""
    (tmp_path / "nvcc").touch(0o755)
    for name in ("CUDA_HOME", "CUDA_PATH", "FLASHINFER_NVCC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))

    def find(version, packages=(), **environment):
        site = copy_of(version, tmp_path / "site")
        for name, installed in dict(packages).items():
            (info := site / f"{name}-{installed}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {installed}\n")
        for name, value in {"PATH": str(tmp_path), **environment}.items():
            monkeypatch.setenv(name, value)
        return installation.problems(files.load(site), version, in_use=True)

    return find


@pytest.mark.parametrize(
    ("version", "packages", "fatal", "command"),
    [
        (
            "0.6.3",
            {JIT: "0.6.2+cu129"},
            True,
            "==0.6.3 --index-url https://flashinfer.ai/whl/cu129`",
        ),
        ("0.7.8", {"flashinfer_cubin": "0.6.13"}, False, "pip install flashinfer-cubin==0.7.8"),
        ("0.7.8", {JIT: "0.7.7+cu130"}, False, "flashinfer download-kernels"),
        ("0.7.8", {JIT: "0.7.8+cu130", PROVIDER: "0.7.8+cu129"}, False, "download-kernels"),
    ],
)
def test_a_stale_package_is_fatal_only_where_the_build_refuses_it(
    problems, version, packages, fatal, command
):
    (problem,) = problems(version, packages)
    assert (problem.fatal, command in problem.text) == (fatal, True)


def test_with_the_check_off_a_stale_package_is_loaded(problems):
    found = problems("0.7.8", {"flashinfer_cubin": "0.6.13"}, FLASHINFER_DISABLE_VERSION_CHECK="1")
    assert [problem.fatal for problem in found] == [True, False]
    assert "unset FLASHINFER_DISABLE_VERSION_CHECK" in found[1].text


@pytest.mark.parametrize(
    ("version", "packages", "prebuilt"),
    [
        ("0.6.3", {}, False),
        ("0.6.3", {JIT: "0.6.3+cu130"}, True),
        ("0.7.8", {JIT: "0.7.8+cu130"}, False),
        ("0.7.8", {JIT: "0.7.8+cu130", PROVIDER: "0.7.8+cu130"}, True),
    ],
)
def test_a_named_toolkit_without_nvcc_hides_the_one_on_the_path(
    problems, tmp_path, version, packages, prebuilt
):
    found = problems(version, packages, CUDA_HOME=str(tmp_path))
    assert ["export CUDA_HOME" in problem.text for problem in found] == [True] * (not prebuilt)


def test_compiling_switched_off(problems):
    (problem,) = problems("0.6.3", FLASHINFER_DISABLE_JIT="1")
    assert "unset FLASHINFER_DISABLE_JIT" in problem.text


def test_the_range_of_an_extra_does_not_apply(problems):
    """0.7.8 asks for 0.1.12 only with its `ptx` extra."""
    assert problems("0.7.8", {"apache_tvm_ffi": "0.1.11"}) == []
