"""The entry points and `rebind()` at start-up. tests/engines has the real engines."""

import os
import subprocess
import sys

import pytest

from tests.rig.releases import CACHE, release

GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
# As an engine loads its plug-ins.
LOAD = """
import importlib.metadata, sys
before = list(sys.meta_path)
try:
    (entry,) = importlib.metadata.entry_points(group={group!r}, name="fi_compat")
    entry.load()()
except Exception:
    pass
"""


def run(program, *path, **variables):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "FLASHINFER_WORKSPACE_BASE": str(CACHE / "workspace"),
        "FI_COMPAT_PLUGIN": "",
    }
    command = sys.executable, "-c", program
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def load(engine, then, *path, mode="rebind"):
    return run(LOAD.format(group=GROUPS[engine]) + then, *path, FI_COMPAT_PLUGIN=mode)


def package(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("engine", GROUPS)
def test_nothing_happens_unless_it_is_asked_for(engine):
    untouched = (
        "print(sys.meta_path == before, {'torch', 'wrapt', 'flashinfer'} & set(sys.modules))"
    )
    done = load(engine, f"assert entry; {untouched}", release("0.4.1"), mode="")
    assert (done.stdout, done.stderr) == ("True set()\n", "")


@pytest.mark.parametrize("engine", GROUPS)
def test_a_misspelt_mode_stops_the_engine(engine):
    done = load(engine, "print('serving')", release("0.4.1"), mode="rebnd")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Unknown FI_COMPAT_PLUGIN 'rebnd'. Did you mean 'rebind'?" in done.stderr


@pytest.mark.parametrize("engine", GROUPS)
def test_an_engine_without_a_registry_of_backends_is_told_to_rebind(engine, tmp_path):
    package(
        tmp_path, {"vllm/__init__.py": "", "vllm/platforms/interface.py": "class Platform: ..."}
    )
    done = load(engine, "print('serving')", tmp_path, mode="backend")
    assert (done.returncode, done.stdout) == (1, "")
    assert "FI_COMPAT_PLUGIN=backend" in done.stderr
    assert "rebind." in done.stderr


def test_without_flashinfer_the_engine_starts_and_is_told():
    done = load("vllm", "print('serving')")
    assert done.stdout == "serving\n"
    assert "FI_COMPAT_PLUGIN has no effect: FlashInfer is not installed" in done.stderr


def test_a_failure_at_flashinfer_s_import_stops_the_engine(tmp_path):
    package(tmp_path, {"vllm/__init__.py": "", "flashinfer/__init__.py": ""})
    then = "try:\n    import flashinfer\nexcept Exception:\n    pass\nprint('serving')"
    done = load("vllm", then, tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "No module named 'flashinfer.fused_moe'" in done.stderr
    assert "Unset FI_COMPAT_PLUGIN to start without it" in done.stderr


def test_a_vllm_that_has_moved_its_experts_is_reported(tmp_path):
    gate = "def has_flashinfer_trtllm_fused_moe(): ..."
    package(tmp_path, {"vllm/__init__.py": "", "vllm/utils/flashinfer.py": gate})
    done = load("vllm", "import flashinfer", tmp_path, release("0.4.1"))
    assert done.returncode == 0
    assert "This vLLM will pass over the trtllm kernels of FlashInfer 0.4.1" in done.stderr


def test_rebind_waits_for_flashinfer_s_import():
    program = """
import importlib.util, sys
import fi_compat as fc
fc.rebind()
fc.rebind()
assert importlib.util.find_spec("flashinfer") and fc.probe().version == "0.4.1"
assert not {"torch", "flashinfer"} & set(sys.modules)
from flashinfer.fused_moe import core, trtllm_fp8_block_scale_moe, trtllm_fp8_block_scale_routed_moe
assert trtllm_fp8_block_scale_moe is core.trtllm_fp8_block_scale_moe
assert trtllm_fp8_block_scale_moe.__wrapped__.__module__ == core.__name__
assert trtllm_fp8_block_scale_routed_moe is fc.fused_moe.trtllm_fp8_block_scale_routed_moe
"""
    done = run(program, release("0.4.1"))
    assert done.returncode == 0, done.stderr
