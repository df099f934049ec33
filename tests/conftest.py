import os
import sys

import pytest

pytest.register_assert_rewrite(
    "tests.support.oracle", "tests.support.cases", "tests.engines.vllm_runs"
)
pytest.register_assert_rewrite("tests.engines.verdicts")
LEVELS = "python", "launcher", "hopper", "cutlass"


def pytest_addoption(parser):
    rig = parser.getgroup("rig", "running tests/rig against a real FlashInfer build")
    rig.addoption("--flashinfer", metavar="VERSION", help="the build; tests/rig needs one")
    rig.addoption("--engine", metavar="NAME==VERSION", help="run tests/engines, not tests/rig")
    rig.addoption("--level", choices=LEVELS, default="python")
    rig.addoption("--random-cases", type=int, default=6, metavar="N")
    rig.addoption("--untidy-tokens", type=int, default=24, metavar="N", help="for each model")
    rig.addoption("--trained", action="store_true", help="also serve Granite: downloads 2.7 GB")
    rig.addoption("--record", action="store_true", help="rewrite tests/rig/recorded on Hopper")


def pytest_ignore_collect(collection_path, config):
    """A process holds one FlashInfer build, so the rig's tests and the others never mix."""
    if not collection_path.name.startswith("test_"):
        return None
    folder = collection_path.parent.name
    if engine := config.getoption("--engine"):
        is_its = collection_path.stem.startswith(f"test_{engine.split('==')[0]}")
        return not (folder == "engines" and is_its) or None
    if config.getoption("--level") == "cutlass" and "cutlass" not in collection_path.name:
        return True
    return (
        folder == "engines" or (folder == "rig") != bool(config.getoption("--flashinfer")) or None
    )


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--random-cases")))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _fresh_process():
    from fi_compat import errors

    errors._already_said.clear()
    if failures := sys.modules.get("fi_compat.failures"):
        failures.forget()


@pytest.fixture(autouse=True)
def _compile_on_first_use(request, monkeypatch):
    """Most tests run one batch on a layer of their own, and would compile a dozen more kernels."""
    is_on_gpu = request.node.get_closest_marker("gpu") or request.config.option.level == "hopper"
    if is_on_gpu and "compiling_ahead" not in request.fixturenames:
        monkeypatch.setattr("fi_compat.backends.precompile.compile_all", lambda *args: None)


@pytest.fixture
def compiling_ahead():
    """Ask for this to have `prepare` compile as it does for users."""


@pytest.fixture(scope="session")
def in_ci():
    return os.environ.get("CI") == "true"
