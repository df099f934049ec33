"""Every check. `nox` runs the default ones; `nox --list` shows them all.

Sessions use the current environment, so that all builds share one torch. A build is unpacked into
the rig's cache and put on the path, never installed.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from tests.rig import releases
from tests.rig.matrix import ENGINES, PINS, ROOT

nox.options.default_venv_backend = "none"
nox.options.allow_parallel = True

# The extras have an environment each, since transformers needs a later huggingface_hub than we do.
LOWEST_TESTS = {
    "checkpoints": "tests/checkpoints/test_loading.py tests/cli tests/fused_moe "
    "tests/layer/test_compile.py tests/layer/test_call.py tests/layer/test_updates.py "
    "tests/module tests/weights/test_weights.py",
    "transformers": "tests/checkpoints tests/integrations tests/models/test_models.py",
}
TEST_TOOLS = (
    *("pytest", "pyyaml", "filelock", "ninja", "psutil", "markdown-it-py", "setuptools>=77"),
    *("apache-tvm-ffi", "numpy", "nvidia-ml-py", "requests", "tqdm"),  # For FlashInfer.
)


def python(session, *arguments, **options):
    # Under `nox -j`, each session keeps to one core.
    session.run(sys.executable, *arguments, env={"OMP_NUM_THREADS": "1"}, **options)


def builds(level):
    versions = [pin.version for pin in PINS.values() if level in pin.levels]
    return nox.parametrize("version", versions, ids=versions)


def run_rig(session, version, level, *options):
    try:
        releases.release(version)
    except releases.Unavailable as reason:
        session.skip(str(reason))
    options = "--flashinfer", version, "--level", level, *options, *session.posargs
    python(session, "-m", "pytest", "-q", "-rfE", "tests/rig", *options)


@nox.session
@builds("launcher")
def launcher(session, version):
    """The build's real C++ checks, on a CPU."""
    if not shutil.which("nvcc"):
        stop = session.error if os.environ.get("CI") == "true" else session.skip
        stop("the launcher level needs nvcc on PATH")
    run_rig(session, version, "launcher")


@nox.session
def unit(session):
    """The tests that load no FlashInfer. With a GPU, the triton backend's too."""
    python(session, "-m", "pytest", "-q", "-rfE", *session.posargs)


def pairs(among):
    listed = [(each, version) for each in ENGINES for version in getattr(each, among)]
    ids = [f"{engine.name}-{engine.version}+{version}" for engine, version in listed]
    return nox.parametrize("engine, version", listed, ids=ids)


def run_engine(session, engine, version, *options):
    options = "--engine", str(engine), "--flashinfer", version, *options, *session.posargs
    python(session, "-m", "pytest", "-q", "-rfE", "tests/engines", *options)


@nox.session(default=False)
@pairs("builds")
def engines(session, engine, version):
    """An engine's real server and its choices, with the plug-in, over the build's real Python."""
    run_engine(session, engine, version)


@nox.session
@pairs("ci")
def some_engines(session, engine, version):
    """Those pairs of `engines` that every change is held to, less their slower tests."""
    run_engine(session, engine, version, "-m", "not thorough")


# Sessions start in this file's order. Short ones come last, so that no core waits at the end.
@nox.session
@builds("python")
def matrix(session, version):
    """The build's real Python, over a model of its native module."""
    run_rig(session, version, "python")


@nox.session
def package(session):
    """The README's example, outside the checkout, from a built wheel and from a git URL."""
    with tempfile.TemporaryDirectory() as scratch:
        python(session, "-m", "build", "--outdir", scratch, ROOT, silent=True)
        shutil.copy(ROOT / "examples" / "qwen3_next.py", scratch)
        sources = {"wheel": next(Path(scratch).glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}
        for name, source in sources.items():
            site = Path(scratch, name)
            python(
                session, "-m", "pip", "install", "--no-deps", "--target", site, source, silent=True
            )
            assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "fi_compat"}
            assert (site / "fi_compat" / "py.typed").exists()
            is_this_copy = f"import fi_compat; assert fi_compat.__file__.startswith({str(site)!r})"
            with session.chdir(scratch):
                for arguments in (
                    ["-c", is_this_copy],
                    ["qwen3_next.py"],
                    [site / "bin" / "fi-compat", "--version"],
                    # With no index and an empty cache, only the packaged records can answer.
                    [site / "bin" / "fi-compat", "diff", "0.4.1", "0.7.8"],
                ):
                    offline = {"PIP_NO_INDEX": "1", "FI_COMPAT_CACHE": str(site / "cache")}
                    variables = {"PYTHONPATH": str(site), **offline}
                    session.run(sys.executable, *arguments, env=variables, silent=True)


@nox.session
def oldest_triton(session):
    """The kernels compile with it. Engines pin older releases than a new environment gets."""
    extras = nox.project.load_toml("pyproject.toml")["project"]["optional-dependencies"]
    (declared,) = (each for each in extras["dev"] if each.startswith("triton"))
    test = "tests/kernels/test_triton_without_gpu.py::test_every_kernel_compiles_and_fits[90]"
    with tempfile.TemporaryDirectory() as site:
        options = "--no-deps", "--no-compile", "--target", site
        python(session, "-m", "pip", "install", *options, declared.replace(">=", "=="), silent=True)
        path = os.pathsep.join((site, str(ROOT / "src")))
        session.run(sys.executable, "-m", "pytest", "-q", test, env={"PYTHONPATH": path})


@nox.session
def lint(session):
    """ruff on everything; strict mypy and the order of the packages on the source."""
    python(session, "-m", "ruff", "check")
    python(session, "-m", "ruff", "format", "--check")
    python(session, "-m", "mypy")
    session.run(Path(sys.executable).with_name("lint-imports"), "--no-cache")


def require_hopper(session):
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        session.error("this level needs an H100 or H200")


@nox.session(default=False)
@builds("hopper")
def hopper(session, version):
    """The build's real routing, activation and finalize kernels, on a Hopper GPU."""
    require_hopper(session)
    run_rig(session, version, "hopper", "--random-cases", "300")


@nox.session(default=False)
@builds("cutlass")
def cutlass(session, version):
    """The build's real CUTLASS MoE kernels, on a Hopper GPU."""
    require_hopper(session)
    run_rig(session, version, "cutlass")


@nox.session(default=False, venv_backend="venv")
@nox.parametrize("extra", [*LOWEST_TESTS], ids=[*LOWEST_TESTS])
def lowest(session, extra):
    """The lowest declared version of every dependency, with one extra. Installs its own torch."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    declared = *project["dependencies"], *project["optional-dependencies"][extra]
    session.install(*(each.replace(">=", "==") for each in declared), *TEST_TOOLS, "-e", ".")
    session.run("pytest", "-q", "-rfE", *(session.posargs or LOWEST_TESTS[extra].split()))


@nox.session(default=False)
def drift(session):
    """The newest release against the newest known. `-- --all` probes every published one."""
    python(session, "-m", "tests.scripts.drift", *session.posargs)


@nox.session(default=False)
@nox.parametrize("name", ["vllm", "sglang"], ids=["vllm", "sglang"])
def newest_engine(session, name):
    """The engine's newest release, on the oldest and the newest pinned build."""
    engine = f"{name}=={releases.newest_version(name)}"
    session.log(engine)
    oldest, *_, newest = PINS
    for version in (oldest, newest):
        run_engine(session, engine, version)


@nox.session(default=False)
@nox.parametrize("tool", ["pip", "uv"], ids=["pip", "uv"])
@nox.parametrize("engine", [None, *ENGINES], ids=["alone", *map(str, ENGINES)])
def installing(session, tool, engine):
    """The commands of docs/installing.md, in a new virtual environment."""
    beside = ["--engine", str(engine)] if engine else []
    python(session, "-m", "tests.scripts.installing", tool, "0.4.1", "0.6.3", "0.7.8", *beside)


@nox.session(default=False)
def granite(session):
    """A trained model through transformers, beside a plain FP8 emulation. Downloads 2.7 GB."""
    session.run(sys.executable, "-m", "tests.integrations.granite", *session.posargs)
