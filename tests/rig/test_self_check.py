"""The self-check against real builds: quiet when they are right, and loud when one is not."""

import logging
import warnings
from unittest import mock

import pytest
import torch

import fi_compat as fc
from fi_compat import fused_moe
from fi_compat.layer import binding
from tests.rig import alarms
from tests.rig.alarms import DEFECTS, planted
from tests.support import cases, problems
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import assert_right

pytestmark = pytest.mark.filterwarnings("ignore:.*on FlashInfer:fi_compat.FiCompatWarning")
reversed_logits, swapped_scales = DEFECTS["reversed logits"], DEFECTS["swapped scales"]
ROUTER = fc.SoftmaxRouter(4)


@pytest.fixture(autouse=True)
def _checking(computing_rig, monkeypatch):
    monkeypatch.delenv("FI_COMPAT_SELF_CHECK")


@pytest.fixture
def plant(rig, monkeypatch):
    return lambda spoil: monkeypatch.setattr(
        rig.native, "module", planted(rig.native.module, spoil)
    )


@pytest.fixture
def healthy(rig):
    return problems.experts(32, 256, 128, "block", rig.device)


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
def test_a_sound_build_passes(rig, case):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using ")
        layer, got, expected = cases.run(case, rig.device)
    assert layer.plan.backend == "trtllm"
    assert not layer._bound.awaits_check
    assert_right(got, expected)


def test_a_routing_defect_moves_auto_to_external_routing(rig, plant):
    plant(reversed_logits)
    _, got, expected = cases.run(cases.SMALL.but("bf16-logits"), rig.device, self_check=False)
    with pytest.raises(AssertionError):
        assert_right(got, expected)

    with pytest.warns(fc.FiCompatWarning, match="(?s)external routing.*self-check failed"):
        layer, got, expected = cases.run(cases.SMALL, rig.device)
    assert (layer.plan.backend, layer.plan.routing) == ("trtllm", "external")
    assert_right(got, expected)


@pytest.mark.usefixtures("sampled_rig")
def test_a_named_backend_raises(rig, plant):
    plant(reversed_logits)
    with pytest.raises(fc.FiCompatError, match=r"trtllm.*self-check failed"):
        cases.run(cases.SMALL, rig.device, backend="trtllm")


@pytest.mark.usefixtures("sampled_rig")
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


@pytest.mark.usefixtures("sampled_rig")
def test_the_drop_in_is_checked_too(rig, plant):
    plant(reversed_logits)
    call = call_for(cases.SMALL, rig.device)
    with pytest.warns(fc.FiCompatWarning, match="self-check failed"):
        assert_right(call.through_drop_in(), call.expected)


def placeholders(fill, device):
    torch.manual_seed(0)
    matrices = fill(32, 256, 256) / 16, fill(32, 256, 128) / 11
    return fc.BlockFp8Weights.quantize(*(each.to(device) for each in matrices))


@pytest.mark.parametrize("fill", [torch.zeros, torch.ones, torch.rand])
@pytest.mark.usefixtures("sampled_rig")
def test_placeholders_are_inconclusive_and_the_real_weights_are_then_checked(
    rig, healthy, plant, fill
):
    layers = [fc.prepare(placeholders(fill, rig.device), ROUTER, "trtllm") for _ in range(2)]
    module = fc.Experts(placeholders(fill, rig.device), ROUTER, "trtllm")
    assert layers[0]._bound.awaits_check
    layers[0].update(healthy.weights())
    assert not layers[0]._bound.awaits_check

    x, sound = problems.activations(5, 256, rig.device), rig.native.module
    before = fc.fp8_moe(x, layers[1], router_logits=x[:, :32])
    plant(reversed_logits)
    with pytest.raises(fc.UnsupportedError, match="fails the self-check"):
        layers[1].update(healthy.weights())
    with mock.patch.object(rig.native, "module", sound):
        assert torch.equal(fc.fp8_moe(x, layers[1], router_logits=x[:, :32]), before)
    for parameter, values in zip(module.parameters(), healthy.tensors, strict=True):
        parameter.copy_(values)
    with pytest.raises(fc.UnsupportedError, match="fails the self-check"):
        module(x, router_logits=x[:, :32])


@pytest.mark.usefixtures("sampled_rig")
def test_weights_that_hide_a_defect_do_not_clear_the_next_layer(rig, healthy, plant):
    plant(swapped_scales)
    even = healthy.changed(lambda gate_up, scale, *rest: scale.fill_(scale.mean()))
    assert not fc.prepare(even.weights(), ROUTER, "trtllm")._bound.awaits_check
    with pytest.raises(fc.FiCompatError, match="self-check failed"):
        fc.prepare(healthy.weights(), ROUTER, "trtllm")
    fc.prepare(even.weights(), ROUTER, "trtllm")


@pytest.mark.usefixtures("sampled_rig")
def test_a_drop_in_on_placeholders_is_told_what_to_call(rig, plant, caplog):
    plant(reversed_logits)
    call = call_for(cases.SMALL, rig.device)
    live = torch.zeros_like(call.arguments["gemm1_weights"])
    with caplog.at_level(logging.WARNING, "fi_compat"):
        call.through_drop_in(gemm1_weights=live)
    assert "call fi_compat.fused_moe.replan()" in caplog.text
    live.data.copy_(call.arguments["gemm1_weights"])
    fused_moe.replan()
    with pytest.warns(fc.FiCompatWarning, match="self-check failed"):
        assert_right(call.through_drop_in(gemm1_weights=live), call.expected)


@pytest.mark.usefixtures("sampled_rig")
def test_weights_that_move_between_calls_are_not_checked_for_ever(rig, monkeypatch):
    monkeypatch.setattr(binding, "_MOST_LAYERS", 2)
    call, counts = call_for(cases.SMALL.but(experts=20), rig.device), []
    for _ in range(3):
        before = rig.native.calls
        call.through_drop_in(gemm1_weights=call.arguments["gemm1_weights"].clone())
        counts.append(rig.native.calls - before)
    assert counts[0] == counts[1] > counts[2] == 1


@pytest.mark.usefixtures("sampled_rig")
def test_a_seeded_sample_raises_no_false_alarm_and_misses_no_defect(rig):
    counts = alarms.run(rig, sound=range(30), defective=range(2 * len(DEFECTS)))
    assert counts["passed"] == 30
    assert counts["caught"] == 2 * len(DEFECTS)


def test_bad_luck_in_the_first_tokens_does_not_condemn_a_layer(rig):
    if (rig.version, rig.level) != ("0.7.8", "python"):
        pytest.skip("the seeds were found on this build's model")
    counts = alarms.run(rig, sound=alarms.UNLUCKY)
    assert counts["passed"] == counts["looked at twice"] == len(alarms.UNLUCKY)
