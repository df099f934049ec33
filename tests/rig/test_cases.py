"""The shared cases, on FlashInfer's own kernels."""

import pytest

from tests import cases
from tests.oracle import assert_right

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


@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_case(rig, case):
    if rig.level == "python" and case.tokens > MODEL_TOKENS:
        case = case.but(tokens=17 if case.tokens < 1000 else 3)
    check(rig, case)


def test_random_case(rig, seed):
    check(rig, cases.random_case(seed, 17 if rig.level == "python" else 5000))
