"""Installation problems, around real builds' own loaders and metadata."""

import pytest

from fi_compat.probing import files, identity, installation
from tests.support.builds import copy_of, stamped

JIT, PROVIDER = "flashinfer_jit_cache", "flashinfer_jit_cache_sm100a"


@pytest.fixture
def problems(tmp_path, monkeypatch):
    """The problems of a build in use, with a compiler on the PATH and these packages beside it."""
    (tmp_path / "nvcc").touch(0o755)
    for name in ("CUDA_HOME", "CUDA_PATH", "FLASHINFER_NVCC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))

    def find(version, packages=(), edit=lambda name, text: text, engine=None, **environment):
        site = copy_of(version, tmp_path / "site", edit)
        if engine:
            (info := site / "vllm-1.0.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: vllm\nVersion: 1.0\nRequires-Dist: {engine}\n")
        for name, installed in dict(packages).items():
            (info := site / f"{name}-{installed}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {installed}\n")
        for name, value in {"PATH": str(tmp_path), **environment}.items():
            monkeypatch.setenv(name, value)
        build = files.load(site)
        return installation.problems(build, identity.read(build).version, in_use=True)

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
    assert ["Set CUDA_HOME" in problem.text for problem in found] == [True] * (not prebuilt)


def test_compiling_switched_off(problems):
    (problem,) = problems("0.6.3", FLASHINFER_DISABLE_JIT="1")
    assert "unset FLASHINFER_DISABLE_JIT" in problem.text


def test_the_range_of_an_extra_does_not_apply(problems):
    """0.7.8 asks for 0.1.12 only with its `ptx` extra."""
    assert problems("0.7.8", {"apache_tvm_ffi": "0.1.11"}) == []


def test_the_withdrawn_beta_that_0_4_1_pins_is_never_asked_for(problems, tmp_path):
    (info := tmp_path / "site/flashinfer_python-0.4.1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(
        "Name: flashinfer-python\nVersion: 0.4.1\nRequires-Dist: apache-tvm-ffi==0.1.0b15\n"
    )
    assert problems("0.4.1") == []
    (problem,) = problems("0.4.1", {"apache_tvm_ffi": "0.2.0"})
    assert problem.text.endswith("Run `pip install 'apache-tvm-ffi<0.2,>=0.1'`.")


@pytest.mark.parametrize(
    ("pin", "way_out"),
    [
        ("==0.1.11", "Run `pip install apache-tvm-ffi==0.1.11`."),
        ("<0.1.13", "Run `pip install 'apache-tvm-ffi<0.1.13,<0.2,>=0.1.11'`."),
        ("==0.1.9", "vllm 1.0 needs apache-tvm-ffi==0.1.9, so no version suits both."),
    ],
)
def test_a_command_keeps_to_an_engine_s_pin(problems, pin, way_out):
    (problem,) = problems("0.7.8", {"apache_tvm_ffi": "0.1.9"}, engine=f"apache-tvm-ffi{pin}")
    assert way_out in problem.text
    assert ("pip install" in problem.text) == way_out.startswith("Run")


def test_a_build_of_one_s_own_refuses_the_published_cubins_and_has_none_to_install(problems):
    (problem,) = problems("0.6.3", {"flashinfer_cubin": "0.6.3"}, stamped("0.6.3+mine"))
    assert problem.fatal
    assert problem.text.endswith(". Run `pip uninstall flashinfer-cubin -y`.")
