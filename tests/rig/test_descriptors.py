"""The GEMM's own host code, on every way that we call it. It needs a published kernel table."""

import dataclasses

import pytest
import torch

import fi_compat as fc
from fi_compat.layer import self_check
from fi_compat.versions.trtllm.defects import DEFECTS
from tests.rig import descriptors
from tests.rig.direct import call_directly
from tests.rig.matrix import PINS
from tests.support import cases, problems
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import Rule

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
FEW = cases.SMALL.but(experts=8, rule=Rule("Renormalize", 2), hidden=512)
FORMATS = "block", "static", "mxfp8", "nvfp4"
SCOUT_TP8 = cases.LLAMA4.but(hidden=1024, inner=1024, share=(0, 2), tokens=1)
ROUTES = [
    *(each.but(tokens=n) for each in (cases.NEXT, cases.KIMI, cases.LLAMA4) for n in (1, 40)),
    *(cases.SMALL.but(twists, tokens=3) for twists in ("quantized ready bf16-logits", "strided")),
    cases.NEXT.but("pre-routed", share=(64, 64)),
    cases.DEEPSEEK.but(format="static", share=(128, 64), tokens=1),
    cases.LITE.but(inner=176, tokens=1),
    cases.LLAMA4.but(experts=128, tokens=1),
    SCOUT_TP8,
    *(FEW.but("pre-routed", format=each, tokens=1) for each in FORMATS),
    *(FEW.but(format=each, hidden=352, inner=160) for each in ("mxfp8", "nvfp4")),
    *(FEW.but(format=each, tokens=n) for each in FORMATS for n in (1, 40, 80, 160, 320, 640)),
]


def faults(gemms):
    assert gemms
    return [text for gemm in gemms for text in descriptors.faults(gemm)]


def needs(rig, format):
    if not PINS[rig.version].has(format):
        pytest.skip(f"this build has no {format} kernel")


@pytest.mark.parametrize("case", ROUTES, ids=str)
def test_operands_fit_and_no_kernel_that_may_hang_is_chosen(rig, gemms, case):
    needs(rig, case.format)
    cases.run(case)
    assert not faults(gemms)
    risks = {name for gemm in gemms for name in descriptors.hazards(gemm)}
    assert not {name for name in risks if DEFECTS[name].present_in(fc.probe())}


@pytest.mark.parametrize("layout", ["plain", "shuffled", "shuffled blocked"])
def test_a_drop_in_call_s_operands_fit(gemms, layout):
    call_for(FEW, "cpu", layout).through_drop_in()
    assert not faults(gemms)
    assert {gemm.depth_block for gemm in gemms} == {128 * ("blocked" in layout)}


def test_prepare_packs_block_weights_as_shuffled_block_major_k_where_that_is_tuned(gemms):
    cases.run(FEW)
    depth = 0 if DEFECTS["block-major-not-tuned"].present_in(fc.probe()) else 128
    assert {(gemm.depth_block, gemm.shuffle_group) for gemm in gemms} == {(depth, 16)}


def test_per_tensor_buffers_are_short_without_the_remedy(gemms, monkeypatch):
    forgotten = dataclasses.replace(DEFECTS["short-intermediates"], spoils=lambda call: False)
    monkeypatch.setitem(DEFECTS, forgotten.id, forgotten)
    cases.run(SCOUT_TP8)
    assert any("under 128 KiB" in text for text in faults(gemms))


def test_a_planted_wrong_stride_is_found(rig, gemms):
    """The launcher checks sizes alone, and the GEMM takes the rows to be adjacent."""
    call = call_for(FEW, "cpu")
    x = call.arguments["hidden_states"]
    call.arguments["hidden_states"] = x.repeat(1, 2)[:, : x.shape[1]]
    call_directly(call, rig.version)
    assert [text for text in faults(gemms) if text.startswith("input: the tensor has strides")]


def test_a_planted_short_buffer_is_found(rig, gemms):
    call = call_for(FEW, "cpu")
    whole = call.arguments["gemm2_weights"]
    call.arguments["gemm2_weights"] = whole[:1].clone().expand_as(whole)  # One expert's memory.
    call_directly(call, rig.version)
    assert [text for text in faults(gemms) if text.startswith("weights: the map reaches")]


def test_a_planted_wrong_belief_of_the_stand_in_is_found(gemms):
    cases.run(FEW)
    gemms[0].depth_block = 128 - gemms[0].depth_block
    assert [text for text in faults(gemms) if "the stand-in reads" in text]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("share", [None, (2, 2)])
def test_the_self_check_reaches_every_tile_that_serving_does(rig, gemms, format, share):
    needs(rig, format)
    first, count = share or (0, FEW.experts)
    weights = problems.experts(count, 1024, 1024, format, "cpu").weights(
        num_experts=FEW.experts, expert_offset=first
    )
    layer = fc.prepare(weights, fc.SoftmaxRouter(2), self_check=False)
    for tokens in (1, *(int(1.4**power) for power in range(5, 22))):
        x = torch.zeros(tokens, 1024, dtype=torch.bfloat16)
        fc.fp8_moe(x, layer, router_logits=x[:, : FEW.experts])
    served = {gemm.tile_rows for gemm in gemms}
    gemms.clear()
    with pytest.MonkeyPatch.context() as patch:  # No kernel runs, so there is nothing to compare.
        patch.setattr(self_check, "errors", lambda got, expected: (0.0, 0.0))
        fc.prepare(weights, fc.SoftmaxRouter(2), self_check=True)
    is_narrowed = "narrow-tiles" in str(layer.plan)
    assert len(served) >= (1 if is_narrowed else 3)
    assert served <= {gemm.tile_rows for gemm in gemms}


@pytest.mark.parametrize(
    ("enable_pdl", "tokens", "is_on"),
    [(None, 8192, True), (None, 8193, False), (True, 8193, True), (False, 1, False)],
)
def test_dependent_launch_reaches_the_gemm(gemms, enable_pdl, tokens, is_on):
    weights = problems.experts(8, 256, 128, "block", "cpu").weights()
    x = torch.zeros(tokens, 256, dtype=torch.bfloat16)
    layer = fc.prepare(weights, fc.SoftmaxRouter(2), enable_pdl=enable_pdl)
    fc.fp8_moe(x, layer, router_logits=x[:, :8])
    assert {gemm.pdl for gemm in gemms} == {is_on}
