"""The self-check against real builds: quiet when they are right, and loud when one is not."""

import warnings

import pytest
import torch

import fi_compat as fc
from fi_compat.layer import binding
from tests import cases
from tests.flashinfer_calls import call_for
from tests.oracle import assert_right

pytestmark = pytest.mark.filterwarnings("ignore:.*Remedy:fi_compat.FiCompatWarning")


@pytest.fixture(autouse=True)
def _checking(computing_rig, monkeypatch):
    monkeypatch.delenv("FI_COMPAT_SELF_CHECK")
    monkeypatch.setattr(binding, "_checked", {})


@pytest.fixture
def plant(rig, monkeypatch):
    """Make the native module alter a call's arguments, as a new silent defect would."""

    def install(spoil):
        real = rig.native.module

        class Spoiled:
            def __getattr__(self, name):
                function = getattr(real, name)
                return lambda *arguments: function(*map(spoil, arguments))

        monkeypatch.setattr(rig.native, "module", Spoiled())

    return install


def reversed_logits(value):
    """Only the caller's own logits are [T, 32], so a hand-over escapes this defect."""
    is_logits = isinstance(value, torch.Tensor) and value.ndim == 2 and value.shape[1] == 32
    return value.flip(1).contiguous() if is_logits else value


def swapped_scales(value):
    is_scale = isinstance(value, torch.Tensor) and value.shape[1:] == (2, 2)
    return value.flip(1).contiguous() if is_scale else value


@pytest.mark.parametrize(
    "case",
    [
        cases.NEXT,
        cases.DEEPSEEK.but(share=(32, 32)),
        cases.KIMI.but(share=(0, 48)),
        cases.LITE,
        cases.LLAMA4,
        cases.LLAMA4.but(name="llama4-narrow", hidden=256),
    ],
    ids=str,
)
def test_a_sound_build_passes_once(rig, case):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using ")
        layer, got, expected = cases.run(case, rig.device)
    assert layer.plan.backend == "trtllm"
    assert list(binding._checked.values()) == [None]
    assert_right(got, expected)

    before = rig.native.calls
    cases.run(case.but(tokens=0), rig.device)
    assert rig.native.calls == before


def test_a_routing_defect_moves_auto_to_external_routing(rig, plant):
    plant(reversed_logits)
    _, got, expected = cases.run(cases.SMALL, rig.device, self_check=False)
    with pytest.raises(AssertionError):
        assert_right(got, expected)

    with pytest.warns(fc.FiCompatWarning, match="(?s)external routing.*self-check failed"):
        layer, got, expected = cases.run(cases.SMALL, rig.device)
    assert (layer.plan.backend, layer.plan.routing) == ("trtllm", "external")
    assert_right(got, expected)


def test_a_named_backend_raises(rig, plant):
    plant(reversed_logits)
    with pytest.raises(fc.FiCompatError, match=r"trtllm.*self-check failed"):
        cases.run(cases.SMALL, rig.device, backend="trtllm")


def test_a_kernel_defect_rules_flashinfer_out(rig, plant):
    plant(swapped_scales)
    if rig.device == "cpu":
        with pytest.raises(fc.FiCompatError, match=r"(?s)No backend.*self-check failed"):
            cases.run(cases.SMALL, rig.device)
        return
    with pytest.warns(fc.FiCompatWarning, match="(?s)Using triton.*self-check failed"):
        layer, got, expected = cases.run(cases.SMALL, rig.device)
    assert layer.plan.backend == "triton"
    assert_right(got, expected)


def test_the_drop_in_is_checked_too(rig, plant):
    plant(reversed_logits)
    call = call_for(cases.SMALL, rig.device)
    with pytest.warns(fc.FiCompatWarning, match="self-check failed"):
        assert_right(call.through_drop_in(), call.expected)
