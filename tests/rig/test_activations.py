"""Activations, terms and biases on FlashInfer's own kernels."""

import dataclasses

import pytest

import fi_compat as fc
from fi_compat.versions.trtllm.defects import DEFECTS
from tests.rig.direct import call_directly
from tests.rig.known_gaps import is_among
from tests.rig.test_cases import check
from tests.support import cases, oracle, problems
from tests.support.cases import ACTIVATION_CASE, ACTIVATIONS, GPT_OSS
from tests.support.flashinfer_calls import call_for, without_its_limit

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
FORMATS = "block", "static", *cases.ROW_SCALED_FORMATS
CASES = [
    ACTIVATION_CASE.but(format=format, activation=activation)
    for format in FORMATS
    for activation in ACTIVATIONS
]
# Padded, and over several calls on the old builds.
RAGGED = cases.NEXT.but("odd-ids pre-routed", hidden=352, inner=160, share=(250, 12), tokens=40)


# The builds whose kernel for a format computes an activation. No build computes the others.
_TERMS = cases.CLAMPED, ACTIVATIONS[1]
BUILDS = {
    **{("block", each): ">=0.6.18" for each in _TERMS},
    ("static", cases.RELU2): ">=0.6.3,!=0.6.8",
    ("per-channel", cases.RELU2): ">=0.7.1",
    **{("mxfp8", each): ">=0.6.13" for each in _TERMS},
    ("mxfp8", cases.GEGLU): ">=0.7.8",
    ("mxfp8", cases.RELU2): ">=0.6.7",
    **{("nvfp4", each): ">0" for each in (*_TERMS, cases.GEGLU)},
    **{("nvfp4", each): ">=0.6.3" for each in (GPT_OSS, cases.RELU2)},
    **{("mxfp4", each): ">0" for each in (*_TERMS, GPT_OSS)},
    ("mxfp4", cases.GEGLU): ">=0.7.8",
    ("mxfp4", cases.RELU2): ">=0.6.5",
    **{(format, cases.STEP): ">=0.7.2.post1" for format in ("static", "mxfp8", "nvfp4")},
}


def is_computed(rig, case):
    return is_among(rig.version, BUILDS.get((case.format, case.activation), "<0"))


def assert_refused(rig, case):
    before = rig.native.calls
    with pytest.raises(fc.UnsupportedError, match="The trtllm backend cannot run"):
        cases.run(case, rig.device, with_answer=False, backend="trtllm")
    assert rig.native.calls == before


def result_of(returned):
    return returned[0] if isinstance(returned, list) else returned


@pytest.mark.parametrize("case", CASES, ids=str)
def test_prepared_and_through_the_drop_in(rig, case):
    if not is_computed(rig, case):
        assert_refused(rig, case)
        return
    check(rig, case)
    call, before = call_for(case, rig.device), rig.native.calls
    got = result_of(call.through_drop_in())
    assert rig.native.calls > before
    assert not rig.computes or oracle.is_right(got, call.expected)


@pytest.mark.parametrize("format", ["static", "mxfp8", "nvfp4"])
def test_a_step_call_without_a_limit_passes_the_self_check(sampled_rig, format, monkeypatch):
    call = without_its_limit(ACTIVATION_CASE.but(format=format), sampled_rig.device)
    if not is_computed(sampled_rig, ACTIVATION_CASE.but(format=format, activation=cases.STEP)):
        pytest.skip("this build has no SwigluStep")
    monkeypatch.setenv("FI_COMPAT_SELF_CHECK", "1")
    monkeypatch.setenv("FI_COMPAT_BACKEND", "trtllm")
    oracle.assert_right(result_of(call.through_drop_in()), call.expected)


def test_a_per_tensor_limit_follows_the_scale_of_quantised_input(computing_rig):
    case = ACTIVATION_CASE.but(format="static", activation=cases.STEP)
    if not is_computed(computing_rig, case):
        pytest.skip("this build has no SwigluStep")
    device = computing_rig.device
    weights = problems.experts(8, 512, 128, "static", device, cases.STEP).weights()
    scale = 4 * weights.input_scale.max()
    x = (problems.activations(7, 512, device) / scale).to(oracle.FP8)
    given = {"x_scale": scale, "router_logits": problems.logits_for(case.rule, 7, 8, None, device)}
    layers = (fc.prepare(weights, fc.SoftmaxRouter(4), each) for each in ("trtllm", "reference"))
    oracle.assert_right(*(fc.fp8_moe(x, layer, **given) for layer in layers))


@pytest.mark.parametrize("twists", ["", "bf16-input", "bf16-input pre-routed"])
@pytest.mark.parametrize("self_check", [False, True], ids=["alone", "with-the-self-check"])
def test_gpt_oss_as_engines_call_it(computing_rig, twists, self_check, monkeypatch, request):
    if self_check:
        request.getfixturevalue("sampled_rig")
        monkeypatch.setenv("FI_COMPAT_SELF_CHECK", "1")
    monkeypatch.setenv("FI_COMPAT_BACKEND", "trtllm")
    call = call_for(
        ACTIVATION_CASE.but(twists, format="mxfp4", activation=GPT_OSS), computing_rig.device
    )
    oracle.assert_right(result_of(call.through_drop_in()), call.expected)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_terms_survive_padding_and_a_share_of_the_experts(rig, format):
    case = RAGGED.but(format=format, activation=GPT_OSS)
    (check if is_computed(rig, case) else assert_refused)(rig, case)


def test_a_dead_expert_keeps_its_bias(sampled_rig):
    case = ACTIVATION_CASE.but(format="nvfp4", activation=GPT_OSS)
    if not is_computed(sampled_rig, case):
        pytest.skip("this build's NVFP4 kernel has no bias")
    stored = problems.experts(8, 512, 128, "nvfp4", sampled_rig.device, GPT_OSS)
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
