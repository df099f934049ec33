"""`rebind()` on a real build: what it exports, and that what worked before still works."""

import dataclasses
import functools
import inspect
import logging
import sys
import types

import pytest
import torch

import fi_compat as fc
from fi_compat import features, fused_moe, plan
from fi_compat.backends.triton.support import TritonBackend
from fi_compat.features import Table
from fi_compat.fused_moe import cache
from fi_compat.spec.formats import BLOCK_FP8
from fi_compat.versions import library
from tests.rig import test_tactics
from tests.support import cases, problems
from tests.support.flashinfer_calls import call_for, packed
from tests.support.oracle import FP8, Rule, assert_right

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
BLOCK, FP4 = "trtllm_fp8_block_scale_moe", "trtllm_fp4_block_scale_moe"
ROUTED = "trtllm_fp8_block_scale_routed_moe"
NVFP4 = cases.SMALL.but("bf16-logits", format="nvfp4", experts=8, hidden=512)
REBOUND = [name for name in fused_moe.__all__ if name != "replan"]


@pytest.fixture
def theirs(rig, monkeypatch):
    """`flashinfer.fused_moe`, not yet rebound. The test's changes to FlashInfer are undone."""
    import flashinfer.fused_moe

    monkeypatch.setattr(library, "originals", {})
    monkeypatch.setattr(cache, "by_address", {})
    monkeypatch.setattr(cache, "refusals", {})
    modules = flashinfer, flashinfer.fused_moe, flashinfer.fused_moe.core
    saved = [(vars(module), dict(vars(module))) for module in modules]
    yield flashinfer.fused_moe
    for names, before in saved:
        for name in REBOUND:
            names.pop(name, None)
        names.update(before)


def spy_on(theirs, name, result=None):
    """Record what reaches the build's function. With a `result`, the function does not run."""
    real, received = getattr(theirs, name), []

    @functools.wraps(real)
    def spy(*args, **kwargs):
        received.append(inspect.signature(real).bind(*args, **kwargs).arguments)
        return real(*args, **kwargs) if result is None else result

    setattr(theirs, name, spy)
    return received


def as_the_build_takes_it(call, **changes):
    parameters = fc.probe().parameters[call.name]
    arguments = call.arguments | {"tile_tokens_dim": 8} | changes
    return {name: value for name, value in arguments.items() if name in parameters}


def test_every_function_and_enum_is_there_and_the_build_s_enums_stay(theirs):
    import flashinfer

    original, methods = getattr(theirs, BLOCK), theirs.RoutingMethodType
    fc.rebind()
    exported = {name: getattr(theirs, name) for name in REBOUND}
    fc.rebind()
    assert exported == {name: getattr(theirs, name) for name in REBOUND}
    assert getattr(flashinfer, BLOCK) is exported[BLOCK] is not original
    assert inspect.signature(exported[BLOCK]) == inspect.signature(original)
    assert library.function(BLOCK) is original
    assert exported["RoutingMethodType"] is methods
    assert theirs.core.ActivationType.Swiglu == 3


@pytest.mark.parametrize("by_hand", [False, True])
def test_we_never_call_ourselves(computing_rig, theirs, by_hand, monkeypatch, caplog):
    monkeypatch.setenv("FI_COMPAT_SELF_CHECK", "1")
    if by_hand:
        setattr(theirs, BLOCK, getattr(fused_moe, BLOCK))
    else:
        fc.rebind()
    with caplog.at_level(logging.INFO, "fi_compat"):
        for seed in range(2):
            call = call_for(cases.SMALL.but(seed=seed), computing_rig.device)
            assert_right(getattr(theirs, BLOCK)(**call.arguments), call.expected)
    (line,) = (each for each in caplog.messages if "layer of 32 experts" in each)
    assert f"backend trtllm (FlashInfer {computing_rig.version}), native routing" in line


def test_a_recursion_is_not_taken_for_a_backend_s_failure(rig, theirs, monkeypatch):
    def endless(*args, **kwargs):
        endless()

    monkeypatch.setenv("FI_COMPAT_SELF_CHECK", "1")
    setattr(theirs, BLOCK, endless)
    with pytest.raises(RecursionError):
        call_for(cases.SMALL.but(experts=12), rig.device).through_drop_in()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_core_and_earlier_imports_are_rebound(computing_rig, theirs, is_wrapped, monkeypatch):
    """No build takes both of these keywords, and 0.4.1 would not take the logits."""
    early, wrapped = types.ModuleType("my_layer"), []
    early.experts = getattr(theirs, BLOCK)
    monkeypatch.setitem(sys.modules, "my_layer", early)

    @functools.wraps(early.experts)
    def profiled(*args, **kwargs):
        wrapped.append(None)
        return (early.experts if len(wrapped) % 2 else getattr(theirs.core, BLOCK))(*args, **kwargs)

    if is_wrapped:
        setattr(theirs, BLOCK, profiled)
    fc.rebind()
    call = call_for(cases.SMALL.but("bf16-logits"), computing_rig.device)
    for function in (early.experts, getattr(theirs.core, BLOCK), getattr(theirs, BLOCK)):
        got = function(**call.arguments, tile_tokens_dim=8, workspace_buffer=None)
        assert_right(got, call.expected)
    assert len(wrapped) == 3 * is_wrapped
    assert all(hasattr(theirs.core, name) for name in REBOUND)


@pytest.mark.parametrize("case", [cases.SMALL, cases.SMALL.but("pre-routed"), NVFP4], ids=str)
def test_positional_arguments_are_in_this_build_s_order(computing_rig, theirs, case):
    """Each call ends on enable_pdl=False, which without rebind() can be ambiguous."""
    call = call_for(case, computing_rig.device)
    if call.name not in fc.probe().parameters:
        pytest.skip("this build lacks the function")
    order = fc.probe().parameters[call.name]
    values = as_the_build_takes_it(call, do_finalize=True, enable_pdl=False)
    fc.rebind()
    got = getattr(theirs, call.name)(*(values[n] for n in order[: order.index("enable_pdl") + 1]))
    assert_right(got[0] if case is NVFP4 else got, call.expected)


def test_a_rebound_call_compiles_whole(sampled_rig, theirs):
    fc.rebind()
    call = call_for(cases.SMALL, sampled_rig.device)
    assert_right(call.compiled(theirs), call.expected)


def test_an_activation_s_number_is_this_build_s(rig, theirs):
    call = call_for(cases.SMALL.but(format="static"), rig.device)
    if "activation_type" not in fc.probe().parameters[call.name] or rig.version == "0.6.8":
        pytest.skip("this build's per-tensor function takes none")
    identity = theirs.core.ActivationType.Identity
    received = spy_on(theirs, call.name, torch.zeros_like(call.values, dtype=torch.bfloat16))
    fc.rebind()
    with pytest.warns(fc.FiCompatWarning, match="activation_type is passed on .* unchecked"):
        getattr(theirs, call.name)(**call.arguments, activation_type=identity.value)
    assert received[-1]["activation_type"] is identity


def test_what_we_refuse_and_meets_no_defect_is_passed_on_with_one_warning(rig, theirs, recwarn):
    call, result = call_for(NVFP4, rig.device), [torch.zeros(1)]
    received = spy_on(theirs, FP4, result)
    fc.rebind()
    for tokens in (3, 4):
        given = {"hidden_states": call.values[:tokens].to(FP8), "hidden_states_scale": None}
        arguments = as_the_build_takes_it(call, **given)
        assert getattr(theirs, FP4)(**arguments) is result
        assert all(received[-1][name] is value for name, value in arguments.items())
    (warning,) = (str(each.message) for each in recwarn if "passed on" in str(each.message))
    assert "unchecked" in warning
    assert "FP8 without hidden_states_scale" in warning


def test_a_layer_that_is_passed_on_is_planned_once(rig, theirs, monkeypatch):
    """A build that requires what we do not know, and no Triton to take over."""
    monkeypatch.setattr(TritonBackend, "formats", (BLOCK_FP8,))
    required = Table(dict.fromkeys(fc.probe().required, ("novelty",)))
    unread = dataclasses.replace(fc.probe(), required=required)
    monkeypatch.setattr(features, "probe", lambda: unread)
    plans, choose = [], plan.choose
    monkeypatch.setattr(plan, "choose", lambda *args: plans.append(args) or choose(*args))
    received = spy_on(theirs, FP4, [torch.zeros(1)])
    fc.rebind()
    arguments = as_the_build_takes_it(call_for(NVFP4, rig.device))
    getattr(theirs, FP4)(**arguments)
    planned = len(plans)
    getattr(theirs, FP4)(**arguments)
    assert (len(received), len(plans)) == (2, planned)
    assert all(each["routing_logits"] is arguments["routing_logits"] for each in received)


def add_argument(theirs, name, argument="novelty"):
    """Make the build's function one of a later release, in which `argument` scales the result."""
    real, received = getattr(theirs, name), []

    def newer(*args, **kwargs):
        factor = kwargs.pop(argument, None)
        received.append(kwargs)
        result = real(*args, **kwargs)
        return result if factor is None else result * factor

    signature = inspect.signature(real)
    added = inspect.Parameter(argument, inspect.Parameter.KEYWORD_ONLY, default=None)
    newer.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    setattr(theirs, name, newer)
    return received


@pytest.fixture
def _with_a_pre_routed_function(rig):
    if ROUTED not in fc.probe().parameters:
        pytest.skip("this build has none")


@pytest.mark.usefixtures("_with_a_pre_routed_function")
def test_an_argument_of_a_future_release_is_passed_on(computing_rig, theirs):
    received = add_argument(theirs, BLOCK)
    fc.rebind()
    call = call_for(cases.SMALL.but("bf16-logits"), computing_rig.device)
    arguments = as_the_build_takes_it(call)
    assert_right(getattr(theirs, BLOCK)(**arguments, novelty=None), call.expected)
    strided = {"hidden_states_scale": arguments["hidden_states_scale"].T.contiguous().T}
    with pytest.warns(fc.FiCompatWarning, match="novelty is new to fi_compat"):
        got = getattr(theirs, BLOCK)(**arguments | strided, novelty=2)
    assert_right(got, 2 * call.expected)
    assert received[-1]["routing_logits"] is arguments["routing_logits"]


def misrouted_call(device):
    """Every build rounds this bias or these sigmoids, or misreads them."""
    case = cases.SMALL.but(rule=Rule("DeepSeekV3", 4, (4, 2), 2.5), tokens=40)
    bias = 7 + problems.bias_for(case.rule, case.experts, device)
    return call_for(case, device, bias=bias)


@pytest.mark.usefixtures("_with_a_pre_routed_function")
def test_an_unknown_argument_is_carried_past_a_routing_defect(computing_rig, theirs):
    add_argument(theirs, BLOCK)
    add_argument(theirs, ROUTED)
    fc.rebind()
    call = misrouted_call(computing_rig.device)
    with pytest.warns(fc.FiCompatWarning, match="with our router"):
        got = getattr(theirs, BLOCK)(**as_the_build_takes_it(call), novelty=2)
    assert_right(got, 2 * call.expected)


@pytest.mark.parametrize(
    ("argument", "functions"), [("novelty", [BLOCK]), ("routing_novelty", [BLOCK, ROUTED])]
)
def test_a_call_that_would_meet_a_defect_is_refused(rig, theirs, argument, functions):
    for name in fc.probe().parameters.keys() & functions:
        add_argument(theirs, name, argument)
    fc.rebind()
    arguments, before = as_the_build_takes_it(misrouted_call(rig.device)), rig.native.calls
    with pytest.raises(fc.FiCompatError, match=f"(?s){argument} is new.*large-bias"):
        getattr(theirs, BLOCK)(**arguments, **{argument: 2})
    assert rig.native.calls == before


def test_flashinfer_s_routing_is_kept_where_it_is_named(rig, theirs, monkeypatch):
    if not fc.probe().markers["logits-read-as-given"]:
        pytest.skip("this build's sigmoid routing has worse defects")
    monkeypatch.setenv("FI_COMPAT_ROUTING", "native")
    received = add_argument(theirs, BLOCK)
    fc.rebind()
    call = call_for(cases.LLAMA4.but(format="block"), rig.device)
    method = theirs.RoutingMethodType.SigmoidRenorm
    with pytest.warns(fc.FiCompatWarning, match="native keeps sigmoid-through-tanh"):
        getattr(theirs, BLOCK)(**as_the_build_takes_it(call, routing_method_type=method), novelty=2)
    assert len(received) == 1


@pytest.mark.usefixtures("_with_a_pre_routed_function")
def test_an_expert_that_a_passed_on_row_names_twice_counts_twice(computing_rig, theirs):
    add_argument(theirs, ROUTED)
    fc.rebind()
    call = call_for(cases.SMALL.but("pre-routed"), computing_rig.device)
    call.ids[:, 1] = call.ids[:, 0]
    arguments = as_the_build_takes_it(call, topk_ids=packed(call.ids, call.weights))
    assert_right(getattr(theirs, ROUTED)(**arguments, novelty=2), 2 * call.expected)


def test_a_passed_on_call_is_kept_from_kernels_that_may_hang(rig, theirs, gemms):
    if fc.probe().markers["zero-block-nan"]:
        pytest.skip("this build is not passed a block call")
    add_argument(theirs, BLOCK)
    fc.rebind()
    for tokens in test_tactics.SIZES:
        call = call_for(test_tactics.FEW.but("bf16-logits", inner=512, tokens=tokens), rig.device)
        getattr(theirs, BLOCK)(**as_the_build_takes_it(call), novelty=1)
    assert not test_tactics.risks(gemms)


def test_a_batch_too_short_for_flashinfer_s_buffers_is_not_passed_on(rig, theirs):
    if fc.probe().markers["per-tensor-weights-on-input"]:
        pytest.skip("this build gets every batch wrong")
    call = call_for(cases.SMALL.but("bf16-logits", format="static", tokens=1), rig.device)
    add_argument(theirs, call.name)
    fc.rebind()
    with pytest.raises(fc.FiCompatError, match=r"can fault on 1 tokens|per-tensor-arity"):
        getattr(theirs, call.name)(**as_the_build_takes_it(call), novelty=2)


def test_llama4_routing_with_the_weight_on_the_output_is_not_guessed_at(rig, theirs):
    """SGLang's call. FlashInfer hands the weight to the first GEMM and to the final sum."""
    fc.rebind()
    call, before = call_for(cases.LLAMA4.but("bf16-logits"), rig.device), rig.native.calls
    with pytest.raises(fc.FiCompatError, match="Pass True for Llama 4"):
        getattr(theirs, call.name)(**as_the_build_takes_it(call, use_routing_scales_on_input=False))
    assert rig.native.calls == before


def test_what_flashinfer_would_get_wrong_is_not_passed_on(rig, theirs, monkeypatch):
    fc.rebind()
    call, before = call_for(cases.SMALL, rig.device), rig.native.calls
    strided = call.arguments["gemm1_weights"].view(torch.uint8).mT.contiguous().mT.view(FP8)
    with pytest.raises(fc.FiCompatError, match="must be contiguous"):
        getattr(theirs, BLOCK)(**as_the_build_takes_it(call, gemm1_weights=strided))
    if fc.probe().markers["per-tensor-weights-on-input"]:
        monkeypatch.setenv("FI_COMPAT_BACKEND", "trtllm")
        call = call_for(cases.SMALL.but(format="static", hidden=512), rig.device)
        with pytest.raises(fc.FiCompatError, match="per-tensor-weights-on-input"):
            getattr(theirs, call.name)(**as_the_build_takes_it(call))
    assert rig.native.calls == before


def test_another_backend_named_is_not_swapped_for_flashinfer(rig, theirs, monkeypatch):
    monkeypatch.setenv("FI_COMPAT_BACKEND", "reference")
    fc.rebind()
    call = call_for(NVFP4, rig.device)
    given = {"hidden_states": call.values.to(FP8), "hidden_states_scale": None}
    with pytest.raises(fc.FiCompatError, match="FP8 without hidden_states_scale"):
        getattr(theirs, FP4)(**as_the_build_takes_it(call, **given))


def test_an_unfinalized_result_keeps_this_build_s_shapes(rig, theirs):
    if rig.level == "python":
        pytest.skip("the real launcher makes these tensors")
    arguments = as_the_build_takes_it(call_for(NVFP4, rig.device), do_finalize=False)
    direct = getattr(theirs, FP4)(**arguments)
    fc.rebind()
    rebound = getattr(theirs, FP4)(**arguments)
    assert [each.shape for each in rebound[1:]] == [each.shape for each in direct[1:]]


def test_the_layout_helpers_that_engines_import(theirs):
    fc.rebind()
    from flashinfer.fused_moe.core import _maybe_get_cached_w3_w1_permute_indices as first_rows
    from flashinfer.quantization.fp4_quantization import block_scale_interleave

    from tests.support.flashinfer_calls import shuffled

    rows = torch.arange(128, dtype=torch.uint8)[:, None].repeat(1, 4)
    gated = torch.stack(rows.chunk(2), 1).flatten(0, 1)
    for is_gated, expected in ((True, gated), (False, rows)):
        order = first_rows({}, rows, 128, is_gated_act_gemm=is_gated)
        assert torch.equal(rows[order], shuffled(expected[None], 32)[0])
    assert callable(block_scale_interleave)
