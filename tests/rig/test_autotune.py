"""Calls inside FlashInfer's own autotune()."""

import pytest

import fi_compat as fc
from fi_compat.versions.trtllm.defects import DEFECTS
from tests.rig.direct import call_directly
from tests.support import cases
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import assert_right

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")


@pytest.mark.parametrize(
    "case",
    [
        cases.SMALL,
        cases.SMALL.but("bf16-logits"),
        cases.SMALL.but("pre-routed"),
        cases.CODER,
        cases.NEXT.but("external"),
        cases.LITE,
    ],
    ids=str,
)
def test_right_while_tuning_and_after(rig, tuner, case):
    from flashinfer.autotuner import autotune

    # The model has no tactics, so tuning longer batches on it would only take time.
    hints = {"tune_max_num_tokens": 64} if rig.level == "python" else {}
    self_check = rig.computes and case is cases.SMALL
    with autotune(True):
        results = [cases.run(case, rig.device, self_check=self_check, **hints)]
        assert tuner.is_tuning_mode
    results += [cases.run(case.but(tokens=tokens), rig.device, **hints) for tokens in (8, 23)]
    for layer, got, expected in results:
        assert layer.plan.backend == "trtllm"
        if rig.computes:
            assert_right(got, expected)


def test_tuning_reaches_flashinfer_unless_the_plan_says_otherwise(rig, tuner):
    from flashinfer.autotuner import autotune

    with autotune(True):
        layer, _, _ = cases.run(cases.SMALL.but("bf16-logits"), rig.device)
    can_tune = not rig.version.startswith("0.4.1")
    kept_out = any("autotuning" in workaround for workaround in layer.plan.workarounds)
    assert kept_out == (rig.version == "0.6.5")
    assert bool(tuner.profiling_cache) == (can_tune and not kept_out)


def test_block_major_weights_are_tuned_or_the_user_is_told(rig, tuner, recwarn):
    from flashinfer.autotuner import autotune

    if rig.level == "python" or rig.version in ("0.4.1", "0.6.5"):
        pytest.skip("needs the launcher of a build on which we tune block FP8")
    with autotune(True):
        call_for(cases.SMALL.but("bf16-logits"), rig.device, "shuffled blocked").through_drop_in()
    is_told = any("block-major-not-tuned" in str(each.message) for each in recwarn)
    assert is_told == DEFECTS["block-major-not-tuned"].present_in(fc.probe())
    assert bool(tuner.profiling_cache) != is_told


def test_flashinfer_alone_cannot_tune_a_pre_routed_call(rig, tuner):
    from flashinfer.autotuner import autotune

    if not DEFECTS["tuner-needs-logits"].present_in(fc.probe()):
        pytest.skip("this build does not have the defect")
    with autotune(True), pytest.raises(AttributeError, match="NoneType"):
        call_directly(call_for(cases.SMALL.but("pre-routed"), rig.device), rig.version)


def test_flashinfer_alone_loses_a_tuned_tile(rig, tuner):
    from flashinfer.autotuner import autotune

    if rig.level == "python" or not DEFECTS["tuned-tile-not-found"].present_in(fc.probe()):
        pytest.skip("needs the launcher of a build with the defect")
    # 200 tokens take the tactic tuned for 128, whose tile size is not offered for 200.
    case = cases.SMALL.but("bf16-logits", format="static")
    tuned, later = (call_for(case.but(tokens=n), rig.device) for n in (128, 200))
    with autotune(True):
        tuned.through_drop_in()
    later.through_drop_in()
    with autotune(True):
        call_directly(tuned, rig.version)
    with pytest.raises(RuntimeError, match="::at"):
        call_directly(later, rig.version)
