import json
import os
import subprocess
import sys

import pytest

from tests.engines import machine, wheels
from tests.engines.vllm_runs import _as_a_backend, _at_the_extremes, _on_a_cpu, generate, start  # noqa: F401
from tests.rig.matrix import ROOT, Engine
from tests.rig.releases import CACHE


@pytest.fixture(scope="session")
def engine(request):
    return Engine(*request.config.getoption("--engine").split("=="))


@pytest.fixture(scope="session")
def version(request):
    return request.config.getoption("--flashinfer")


@pytest.fixture(scope="session")
def level(request):
    return request.config.getoption("--level")


@pytest.fixture
def environment(engine, version, level, tmp_path):
    """The variables of an engine's process, with the plug-in on."""
    on_gpu = level == "hopper"  # There the engine is the installed one, with its operations.
    path = [ROOT, *([] if on_gpu else wheels.folders(engine)), os.environ.get("PYTHONPATH", "")]
    return {
        **os.environ,
        **machine.PRIVATE,
        **({} if on_gpu else machine.WITHOUT_A_GPU),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "OMP_NUM_THREADS": "1",
        "FI_COMPAT_PLUGIN": "rebind",
        "RIG_FLASHINFER": version,
        "RIG_LEVEL": level,
        "RIG_GPU": "b200",
        "VLLM_CACHE_ROOT": str(CACHE / "engines" / f"{engine.name}-{engine.version}-cache"),
        "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR": str(tmp_path / "tactics"),
        "SGLANG_CACHE_DIR": str(tmp_path / "tactics"),
        "VLLM_HAS_FLASHINFER_CUBIN": "1",  # Or vLLM would ask their server whether it is there.
    }


@pytest.fixture
def run_engine(environment, version, level, tmp_path):
    """Run one of this package's scripts in a process of its own, and return how that ended."""

    def run(script, job, **variables):
        job = job | {"flashinfer": version, "level": level, "folder": str(tmp_path)}
        (tmp_path / "job.json").write_text(json.dumps(job))
        done = subprocess.run(
            [sys.executable, "-m", f"tests.engines.{script}", tmp_path / "job.json"],
            env=environment | variables,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        print(done.stdout)
        return done

    return run
