"""The shared cases, on FlashInfer's own kernels."""

import pytest

from tests.rig.alarms import DEFECTS, planted
from tests.rig.known_gaps import is_among
from tests.support import cases
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import assert_right, is_right

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
# The model has no code that depends on a longer batch, and it is slow.
MODEL_TOKENS = 40


def check(rig, case):
    before = rig.native.calls
    layer, got, expected = cases.run(case, rig.device, with_answer=rig.computes)
    assert layer.plan.backend == "trtllm"
    assert (rig.native.calls > before) == (case.tokens > 0)
    if rig.computes:
        assert_right(got, expected)


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        listed = cases.CASES
        if metafunc.config.getoption("--level") == "python":
            listed = [
                case if case.tokens <= MODEL_TOKENS else case.but(tokens=17) for case in listed
            ]
        metafunc.parametrize("case", [*dict.fromkeys(listed)], ids=str)


def test_case(rig, case):
    check(rig, case)


@pytest.mark.parametrize("twists", ["", "bf16-logits"], ids=["float32", "bfloat16"])
def test_who_routes_logits_of_each_type(computing_rig, twists, monkeypatch):
    """The cases rest on this. A defect planted in FlashInfer's routing shows where that runs."""
    native, small = computing_rig.native, cases.SMALL.but(twists)
    monkeypatch.setattr(native, "module", planted(native.module, DEFECTS["reversed logits"]))
    is_ours = not twists and is_among(computing_rig.version, "<0.6.8")
    assert is_right(*cases.run(small, computing_rig.device)[1:]) == is_ours
    call = call_for(small, computing_rig.device)
    assert is_right(call.through_drop_in(), call.expected) == is_ours


def test_random_case(rig, seed):
    check(rig, cases.random_case(seed, 17 if rig.level == "python" else 5000))
