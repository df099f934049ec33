"""Each defect of `cutlass_fused_moe` shows in a direct call to the real kernels, and not via us."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fi_compat as fc
from fi_compat.versions.cutlass.defects import DEFECTS
from tests.rig import releases
from tests.rig.cutlass_triggers import TRIGGERS
from tests.rig.native import build_cutlass

_WAYS = "direct", "ours", "passed-on"
_PATIENCE_SECONDS = 150
# No trigger is known. These show that the remedy, which is applied all the same, does no harm.
_NOT_SHOWN = {"cutlass-idle-rank"}
_REFUSED = {"bf16_scales": "dtype", "no_input_scale_per_tensor": "None", "fp16_output": "input's"}
_MAY_END_THE_PROCESS = ("repeated", "no_input", "no_nvcc", "idle")


def _run(version, way, names):
    command = sys.executable, "-m", "tests.rig.cutlass_triggers", version, way, *names
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return dict.fromkeys(((way, name) for name in names), ("hangs", ""))
    found = dict.fromkeys(names, ("ends", f"status {done.returncode}: {done.stderr[-400:]}"))
    for line in done.stdout.splitlines():
        found |= json.loads(line) if line.startswith('{"') else {}
    return {(way, name): each for name, each in found.items()}


@pytest.fixture(scope="module")
def outcomes(rig):
    if rig.level != "cutlass":
        pytest.skip("needs the real kernels")
    names = [
        name
        for name in TRIGGERS
        if "per_tensor" not in name or "per-tensor" in build_cutlass.formats(rig.version)
        if "geglu" not in name or "activation_type" in fc.probe().parameters["cutlass_fused_moe"]
    ]
    risky = [name for name in names if name.startswith(_MAY_END_THE_PROCESS)]
    jobs = [("direct", [name]) for name in risky] + [("ours", names), ("passed-on", ["no_nvcc"])]
    jobs += [("direct", [name for name in names if name not in risky])]
    jobs += [("passed-on", [name for name in names if name != "no_nvcc"])]
    with ThreadPoolExecutor(len(jobs)) as pool:
        found = pool.map(lambda job: _run(rig.version, *job), jobs)
    return {key: each for some in found for key, each in some.items()}


@pytest.mark.parametrize("name", TRIGGERS)
def test_it_shows_in_a_direct_call_and_not_through_us(outcomes, name):
    if ("direct", name) not in outcomes:
        pytest.skip("this build's module lacks the format or the activation")
    direct, ours, passed_on = found = [outcomes[way, name] for way in _WAYS]
    print(name, *(f"\n  {way}: {each}" for way, each in zip(_WAYS, found, strict=True)))
    defect = TRIGGERS[name][0]
    if defect is None:
        assert direct[0] == "right"
    elif DEFECTS[defect].present_in(fc.probe()) and defect not in _NOT_SHOWN:
        assert direct[0] != "right"
    else:
        assert direct[0] in ("right", "raises")

    if name in _REFUSED:
        assert [(v, _REFUSED[name] in detail) for v, detail in found[1:]] == [("refused", True)] * 2
    elif name == "no_nvcc" and DEFECTS["cutlass-cache-race"].present_in(fc.probe()):
        # These builds compile inside the call, so only our kernels can do without it.
        assert direct[0] != "right"
        assert ours[0] == "right"
        assert re.search("nvcc (is not found|failed)", passed_on[1])
    else:
        assert (ours[0], passed_on[0]) == ("right", "right")


def test_each_rank_compiles_into_a_folder_of_its_own(rig, tmp_path, monkeypatch):
    if rig.level != "cutlass" or not DEFECTS["cutlass-cache-race"].present_in(fc.probe()):
        pytest.skip("needs real kernels that are compiled inside the call")
    monkeypatch.setenv("FI_COMPAT_RIG_CACHE", str(releases.CACHE))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("TRTLLM_DG_CACHE_DIR", raising=False)
    assert _run(rig.version, "passed-on", ["idle_rank"])["passed-on", "idle_rank"][0] == "right"
    folder = tmp_path / ".tensorrt_llm"
    assert {each.relative_to(folder).parts[0] for each in folder.rglob("*.cubin")} == {"rank-0-7"}
