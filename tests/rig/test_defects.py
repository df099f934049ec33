"""Each defect: FlashInfer alone shows it, we do not, and we would without our remedy."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch

import fi_compat as fc
from fi_compat import features
from fi_compat.backends.trtllm.repair import Repair
from fi_compat.features import Table
from fi_compat.fused_moe import cache
from fi_compat.versions import NEWEST
from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm.defects import DEFECTS
from fi_compat.versions.trtllm.eras import Fp32Era
from fi_compat.versions.trtllm.remedies import Action
from tests.rig import direct
from tests.rig.triggers import TRIGGERS
from tests.support import problems
from tests.support.flashinfer_calls import call_for

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
RECORDED = Path(__file__).parent / "recorded"
SHOWN = [name for name, trigger in TRIGGERS.items() if trigger.defect]


@pytest.fixture(scope="module")
def outcomes(rig, request):
    """What each trigger does to a direct call, at this level."""
    if rig.level != "hopper":
        names = [name for name, trigger in TRIGGERS.items() if not trigger.needs_gpu]
        if rig.level == "launcher":  # On 0.4.1 only a real launch can refuse an empty batch.
            names.remove("no-tokens")
        found = {}
        for name in names:
            with contextlib.suppress(pytest.skip.Exception):
                found[name] = direct.outcome(rig, name)
        return found
    names = sorted(TRIGGERS, key=lambda name: TRIGGERS[name].undefined)
    found = direct.outcomes_in_children(rig.version, rig.level, names)
    if request.config.getoption("--record"):
        record = {"gpu": torch.cuda.get_device_name(), "outcomes": found}
        RECORDED.mkdir(exist_ok=True)
        (RECORDED / f"{rig.version}.json").write_text(json.dumps(record, indent=1) + "\n")
    return found


def test_direct_calls_end_as_recorded_on_hopper(rig, outcomes):
    path = RECORDED / f"{rig.version}.json"
    if not path.exists():
        pytest.skip(f"{rig.version} has no Hopper record")
    recorded = json.loads(path.read_text())["outcomes"]

    def seen(name, verdict):
        if not rig.computes:
            return verdict == "raises"
        return verdict == "ok" if TRIGGERS[name].is_undefined_on(rig.version) else verdict

    def is_bad_luck(name, verdict):
        return verdict == "fault" and TRIGGERS[name].ends_by_chance_on(rig.version)

    differences = {
        name: (outcome, recorded[name])
        for name, outcome in outcomes.items()
        if seen(name, outcome[0]) != seen(name, recorded[name][0])
        and not is_bad_luck(name, outcome[0])
    }
    assert not differences


@pytest.mark.parametrize("name", SHOWN)
def test_flashinfer_alone_fails_where_the_probe_says_so(computing_rig, outcomes, name):
    if name not in outcomes:
        pytest.skip("needs a GPU")
    defect, verdict = DEFECTS[TRIGGERS[name].defect], outcomes[name][0]
    present = defect.present_in(fc.probe())
    assert present is not None
    if computing_rig.version in TRIGGERS[name].hidden_on:
        pytest.skip("the trigger does not reach the defect on this build")
    if not present and computing_rig.version != str(NEWEST):
        pytest.skip("another defect or limit of an older build may spoil the same call")
    if present:
        assert verdict != "ok"
    elif name.endswith("sigmoid-nan"):  # `sigmoid-through-tanh` remains, and gives zeros.
        assert not outcomes[name][1].startswith("inf")
    else:
        assert verdict == ("raises" if name == "missing-tier-unreported" else "ok")


def through_us(name, call):
    if name != "scale-ignored":
        return call.through_drop_in()
    # The drop-in keeps FlashInfer's meaning of the scale. A router applies it.
    given = call.arguments
    router = problems.router_for(TRIGGERS[name].case.rule, given["routing_bias"])
    return fc.fp8_moe(
        given["hidden_states"],
        fc.prepare(call.stored.weights(), router),
        x_scale=given["hidden_states_scale"].T,
        router_logits=given["routing_logits"],
    )


def ways_in(trigger):
    """Up to 0.6.7, only bf16 logits can reach FlashInfer's routing, and only without a bias."""
    if "pre-routed" in trigger.case.twists:
        return ["ids"]
    if "bf16-logits" in trigger.case.twists:
        return ["bfloat16"]
    return ["float32"] if trigger.case.rule.biased else ["float32", "bfloat16"]


@pytest.mark.parametrize(
    ("name", "way"),
    [(name, way) for name, each in TRIGGERS.items() if name != "major-mn" for way in ways_in(each)],
)
def test_right_through_us(rig, name, way):
    if TRIGGERS[name].needs_gpu and rig.level != "hopper":
        pytest.skip("needs a GPU")
    call = TRIGGERS[name].make(rig.device)
    if way == "bfloat16":
        call.arguments["routing_logits"] = call.arguments["routing_logits"].bfloat16()
    result = through_us(name, call)
    if rig.computes:
        verdict, detail = direct.judge(call, lambda: result)
        assert verdict == "ok", detail


@pytest.mark.parametrize("name", ["grouped-sigmoid-nan", "ungrouped-sigmoid-nan"])
def test_underflowing_sigmoids_never_give_nan(computing_rig, name):
    assert TRIGGERS[name].make(computing_rig.device).through_drop_in().isfinite().all()


_OUTSIDE = (Action.ROUTE_OUTSIDE, Action.OUTSIDE_UNLESS_NAMED)
_REMEDIED = (*_OUTSIDE, Action.AVOID_KERNEL, Action.MEND)


@pytest.mark.parametrize(
    "name", [name for name in SHOWN if DEFECTS[TRIGGERS[name].defect].action in _REMEDIED]
)
def test_wrong_through_us_once_we_forget_the_defects(rig, outcomes, name, monkeypatch):
    trigger, build = TRIGGERS[name], fc.probe()
    defect = DEFECTS[trigger.defect]
    if rig.level != "python" or trigger.needs_gpu:
        pytest.skip("only the model can be misused safely")
    if not defect.present_in(build) or rig.version in trigger.hidden_on:
        pytest.skip("this build does not show the defect")
    if defect.id in ("output-not-written", "missing-tier-unreported", "minimax-scale-ignored"):
        pytest.skip("a choice that does not depend on the table avoids it too")
    if defect.id == "fp32-logits-read-as-bf16":
        monkeypatch.setattr(Fp32Era, "logits_type", lambda era, method: "fp32")
    if defect.id == "fp4-logits-misread":
        modern = {"fp32-logits-read-as-bf16": False, "logits-read-as-given": True}
        claimed = Table({**build.markers, **modern})
        monkeypatch.setattr(features, "probe", lambda: dataclasses.replace(build, markers=claimed))
    for other in DEFECTS.values():
        # Several defects send the same routing outside, so those are forgotten together.
        # Repeated tokens take a larger tile, for which there may be a kernel.
        if other.id in (defect.id, "short-intermediates") or {other.action, defect.action} <= set(
            _OUTSIDE
        ):
            monkeypatch.setitem(
                DEFECTS, other.id, dataclasses.replace(other, spoils=lambda call: False)
            )
    monkeypatch.setattr(cache, "by_address", {})
    monkeypatch.setattr(Repair, "__call__", lambda *arguments: None)  # It mends any row of NaN.

    call = trigger.make("cpu")
    if defect.action in _OUTSIDE:
        monkeypatch.setenv("FI_COMPAT_ROUTING", "native")
    if defect.effect is Effect.RAISES:  # It must be the direct call's error, and no other.
        _, message = outcomes[name][1].split(": ", 1)
        with pytest.raises(Exception, match=re.escape(message)):
            call.through_drop_in()
    else:
        result = call.through_drop_in()
        assert direct.judge(call, lambda: result)[0] == "wrong"


def test_major_mn_is_refused_by_name(rig):
    with pytest.raises(fc.FiCompatError, match="weight_layout is MajorMn"):
        TRIGGERS["major-mn"].make(rig.device).through_drop_in()


def test_host_memory_stays_bounded(rig, monkeypatch):
    if not DEFECTS["tuner-cache-grows"].present_in(fc.probe()):
        pytest.skip("this build's cache is bounded")
    from flashinfer.autotuner import AutoTuner

    monkeypatch.setattr("fi_compat.versions.library._CALLS_BETWEEN_TRIMS", 8)
    cache = AutoTuner._find_nearest_profile
    call = call_for(TRIGGERS["unfinalized-weights-mislabelled"].case.but(tokens=1), rig.device)
    sizes = []
    for run in (lambda: direct.call_directly(call, rig.version), call.through_drop_in):
        cache.cache_clear()
        for _ in range(40):
            run()
        sizes.append(cache.cache_info().currsize)
    assert sizes[0] >= 40
    assert sizes[1] <= sizes[0] / 4


def test_flashinfer_alone_finds_no_kernel_for_llama4(rig, outcomes):
    if rig.level == "python":
        pytest.skip("needs the release's kernel table")
    verdict, detail = outcomes["llama4-weight-twice"]
    assert (verdict == "raises") == DEFECTS["llama4-no-kernel"].present_in(fc.probe()), detail
