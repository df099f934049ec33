"""The drop-in functions where FlashInfer cannot run, and what they refuse."""

import gc
import re
from enum import IntEnum

import pytest
import torch

import fi_compat as fc
from fi_compat.fused_moe import cache
from tests.fused_moe.engine_calls import ENGINE_CALLS, FP4_CALLS, check_engine_call
from tests.support import cases
from tests.support.flashinfer_calls import call_for, finalized
from tests.support.oracle import Rule, assert_right

SIGMOID = cases.SMALL.but(rule=Rule("Sigmoid", 4))


@pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
@pytest.mark.parametrize("name", ENGINE_CALLS | FP4_CALLS)
def test_engine_call(name):
    check_engine_call(name, "cpu", lambda call: call.through_drop_in(), on_reference=True)


@pytest.mark.parametrize("case", [*cases.ROUTINGS[:9], cases.DEEPSEEK, cases.LLAMA4], ids=str)
def test_every_routing_method(case):
    call = call_for(case, layout="shuffled")
    assert_right(call.through_drop_in(), call.expected)


def test_an_enum_member_is_read_by_name_not_by_number():
    older = IntEnum("RoutingMethodType", {"Unspecified": 8, "Sigmoid": 99})
    call = call_for(SIGMOID)
    assert_right(call.through_drop_in(routing_method_type=older.Sigmoid), call.expected)
    assert_right(call.through_drop_in(routing_method_type=8), call.expected)
    with pytest.raises(fc.FiCompatError, match="routing_method_type is Unspecified"):
        call.through_drop_in(routing_method_type=older.Unspecified)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gemm1_alpha": torch.ones(8)}, "gemm1_alpha has shape [8]; expected [256]"),
        ({"activation_type": 6}, "an activation_type with no gate"),
        ({"activation_type": 5}, "activation_type needs FlashInfer's own kernel"),
        ({"routing_method_type": 77}, "routing_method_type is 77"),
        ({"topk_group": 0}, "topk_group is 0; with n_group=8"),
        ({"routing_method_type": 1}, "Renormalize routing has no groups"),
        ({"top_k": 300}, "top_k is 300"),
        ({"local_expert_offset": 8}, "reach past num_experts"),
        ({"intermediate_size": 256}, "gemm1_weights has shape"),
        ({"hidden_states_scale": torch.ones(7, 2)}, "expected [2, 7]"),
        ({"hidden_states": torch.ones(7, 256)}, "hidden_states has dtype"),
        ({"output": torch.ones(7, 256)}, "output has dtype"),
        ({"gemm2_weights_scale": None}, "gemm2_weights_scale must be a torch.Tensor"),
    ],
)
def test_refusals_name_the_argument(changes, message):
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        call_for(cases.DEEPSEEK).through_drop_in(**changes)


@pytest.mark.parametrize(
    "ignored",
    [
        {"routed_scaling_factor": 2.5},
        {"routing_bias": torch.arange(32.0)},
        {"norm_topk_prob": False},
    ],
    ids=lambda each: next(iter(each)),
)
def test_what_flashinfer_ignores_is_ignored_aloud(ignored):
    call = call_for(cases.SMALL)
    with pytest.warns(fc.FiCompatWarning, match=f"{next(iter(ignored))}.* has no effect"):
        assert_right(call.through_drop_in(**ignored), call.expected)


@pytest.mark.parametrize("twists", ["", "pre-routed"])
def test_no_tokens(twists):
    call = call_for(cases.SMALL.but(twists, tokens=0))
    assert call.through_drop_in().shape == (0, 256)
    assert [len(each) for each in call.through_drop_in(do_finalize=False)] == [0, 0, 0]


def test_a_layer_is_planned_once_follows_updates_and_is_forgotten(monkeypatch):
    monkeypatch.setattr(cache, "by_address", {})
    call = call_for(cases.SMALL)
    first = call.through_drop_in()
    ((planned,),) = cache.by_address.values()
    fresh_view = call.arguments["gemm1_weights"].view(torch.uint8).view(torch.float8_e4m3fn)
    call.arguments["gemm2_weights_scale"] = call.arguments["gemm2_weights_scale"] * 2
    assert torch.equal(call.through_drop_in(gemm1_weights=fresh_view), first * 2)
    assert list(cache.by_address.values()) == [[planned]]
    del call, fresh_view
    gc.collect()
    assert not cache.by_address


def test_a_known_layer_s_other_tensors_are_still_checked():
    call = call_for(cases.SMALL)
    call.through_drop_in()
    with pytest.raises(fc.FiCompatError, match="gemm2_weights has shape"):
        call.through_drop_in(gemm2_weights=call.arguments["gemm2_weights"][:8])


@pytest.mark.parametrize(
    "case",
    [
        each.but(format="per-channel")
        for each in (cases.SMALL, cases.SMALL.but("pre-routed pair"), cases.LLAMA4)
    ],
    ids=str,
)
def test_per_channel(case):
    call = call_for(case)
    assert_right(call.through_drop_in(), call.expected)
    unfinished = call.through_drop_in(do_finalize=False)
    assert_right(finalized(*unfinished, call.on_input), call.expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_states_scale": torch.ones(7)}, "expected [7, 1]"),
        ({"gemm2_per_channel_weight_scale": torch.ones(32, 2)}, "a scale per row"),
        ({"output2_scale_scalar": torch.ones(1)}, "output2_scale_scalar has shape"),
    ],
)
def test_per_channel_refusals_name_the_argument(changes, message):
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        call_for(cases.SMALL.but(format="per-channel")).through_drop_in(**changes)
