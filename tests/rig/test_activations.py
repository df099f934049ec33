"""Activations, terms and biases on FlashInfer's own kernels."""

import dataclasses

import pytest

import fi_compat as fc
from fi_compat.layer import intake
from fi_compat.plan import choose
from fi_compat.spec import gpus
from fi_compat.versions.defects import DEFECTS
from tests import cases, oracle, problems
from tests.cases import ACTIVATION_CASE, ACTIVATIONS, GPT_OSS
from tests.flashinfer_calls import call_for
from tests.rig.direct import call_directly
from tests.rig.test_cases import check

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
FORMATS = "block", "static", *cases.ROW_SCALED_FORMATS
CASES = [
    ACTIVATION_CASE.but(format=format, activation=activation)
    for format in FORMATS
    for activation in ACTIVATIONS
]
# Padded, and over several calls on the old builds.
RAGGED = cases.NEXT.but("odd-ids pre-routed", hidden=352, inner=160, share=(250, 12), tokens=40)


def needs_flashinfer_s_kernel(case):
    weights = problems.experts(8, 512, 128, case.format, activation=case.activation).weights()
    spec = intake.spec_of(weights, fc.SoftmaxRouter(4), mapped=False)
    if choose(fc.probe(), gpus.named("b200"), spec).backend != "trtllm":
        pytest.skip("this build lacks it, and Triton runs it")


def result_of(returned):
    return returned[0] if isinstance(returned, list) else returned


@pytest.mark.parametrize("case", CASES, ids=str)
def test_prepared_and_through_the_drop_in(rig, case):
    needs_flashinfer_s_kernel(case)
    check(rig, case)
    call, before = call_for(case, rig.device), rig.native.calls
    got = result_of(call.through_drop_in())
    assert rig.native.calls > before
    assert not rig.computes or oracle.is_right(got, call.expected)


@pytest.mark.parametrize("twists", ["", "bf16-input", "bf16-input pre-routed"])
def test_gpt_oss_as_engines_call_it_with_the_self_check(computing_rig, twists, monkeypatch):
    monkeypatch.setenv("FI_COMPAT_SELF_CHECK", "1")
    monkeypatch.setenv("FI_COMPAT_BACKEND", "trtllm")
    call = call_for(
        ACTIVATION_CASE.but(twists, format="mxfp4", activation=GPT_OSS), computing_rig.device
    )
    oracle.assert_right(result_of(call.through_drop_in()), call.expected)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_terms_survive_padding_and_a_share_of_the_experts(rig, format):
    case = RAGGED.but(format=format, activation=GPT_OSS)
    needs_flashinfer_s_kernel(case)
    check(rig, case)


def test_a_dead_expert_keeps_its_bias(computing_rig):
    case = ACTIVATION_CASE.but(format="nvfp4", activation=GPT_OSS)
    needs_flashinfer_s_kernel(case)
    stored = problems.experts(8, 512, 128, "nvfp4", computing_rig.device, GPT_OSS)
    scales = [each.clone() for each in stored.tensors[4:]]
    scales[0][::2] = scales[1][::3] = 0
    dead = dataclasses.replace(stored, tensors=(*stored.tensors[:4], *scales))
    layer = fc.prepare(dead.weights(), fc.SoftmaxRouter(4), "trtllm", self_check=True)
    assert not layer._bound.awaits_check


def test_the_self_check_sees_a_limit_that_is_not_applied(computing_rig, monkeypatch):
    weights = problems.experts(8, 512, 128, "mxfp4", computing_rig.device, cases.CLAMPED).weights()
    real = computing_rig.native.module

    class Unlimited:
        def trtllm_fp4_block_scale_moe(self, *arguments):
            kept = (None if getattr(a, "shape", None) == (8,) else a for a in arguments)
            return real.trtllm_fp4_block_scale_moe(*kept)

    monkeypatch.setattr(computing_rig.native, "module", Unlimited())
    with pytest.raises(fc.UnsupportedError, match="self-check failed: on"):
        fc.prepare(weights, fc.SoftmaxRouter(4), "trtllm", self_check=True)


def test_a_direct_call_loses_an_nvfp4_bias_where_we_say_so(computing_rig):
    case = ACTIVATION_CASE.but(
        "bf16-logits", format="nvfp4", activation=oracle.Activation(biased=True)
    )
    call = call_for(case, computing_rig.device)
    is_right = oracle.is_right(result_of(call_directly(call, computing_rig.version)), call.expected)
    assert is_right != DEFECTS["nvfp4-bias-ignored"].present_in(fc.probe())
