"""Weights that change and experts that move, over a real build."""

import dataclasses

import pytest
import torch

import fi_compat as fc
from fi_compat import fused_moe
from fi_compat.backends.trtllm.repair import Repair
from fi_compat.versions.trtllm import workarounds
from fi_compat.versions.trtllm.defects import DEFECTS
from tests.rig import alarms
from tests.rig.alarms import planted
from tests.rig.matrix import PINS
from tests.support import cases, oracle, placements, problems, stateful
from tests.support.flashinfer_calls import call_for

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
OTHER_FORMATS = ("static", "per-tensor", *cases.ROW_SCALED_FORMATS)
BOTH_WAYS = 5
"""The seed of a life with batches for FlashInfer's routing, and up to 0.6.7 others for ours."""


@pytest.fixture
def nan_rig(computing_rig):
    if not fc.probe().markers["zero-block-nan"]:
        pytest.skip("this build runs dead blocks")
    return computing_rig


def needs(rig, format):
    if not PINS[rig.version].has(format):
        pytest.skip("this build has no such kernel")


@pytest.mark.parametrize("api", stateful.APIS)
@pytest.mark.parametrize("life", [0, 1, BOTH_WAYS])
def test_no_row_is_wrong_in_a_server_s_life(computing_rig, api, life, request):
    if life == 1:  # It has an expert map throughout, so our router does all the routing.
        request.getfixturevalue("sampled_rig")
    steps = 60 if computing_rig.level == "hopper" else 14
    before = computing_rig.native.calls
    assert stateful.live(api, life, "block", computing_rig.device, steps, self_check=False)
    assert computing_rig.native.calls > before


@pytest.mark.parametrize("api", stateful.APIS)
def test_a_life_reaches_flashinfer_s_routing(sampled_rig, api, monkeypatch):
    native = sampled_rig.native
    monkeypatch.setattr(native, "module", planted(native.module, alarms.DEFECTS["reversed logits"]))
    with pytest.raises(AssertionError, match="a row is off"):
        stateful.live(api, BOTH_WAYS, "block", sampled_rig.device, 14, self_check=False)


@pytest.mark.parametrize("format", OTHER_FORMATS)
@pytest.mark.parametrize("api", ["prepare", "module"])
def test_every_format_follows_an_update(sampled_rig, api, format):
    needs(sampled_rig, format)
    seed, steps = len(api) + len(format), 20 if sampled_rig.level == "hopper" else 2
    assert stateful.live(api, seed, format, sampled_rig.device, steps, backend="trtllm")


def test_a_life_shows_an_update_to_new_addresses(sampled_rig, monkeypatch):
    def rebinding(layer, weights, router, expert_map):
        vars(layer).update(vars(fc.prepare(weights, router, expert_map=expert_map)))
        kept.append(dict(vars(layer)))  # The old memory must not be freed under a graph.

    kept, real = [], fc.prepare
    monkeypatch.setattr(
        fc, "prepare", lambda *a, **k: (layer := real(*a, **k), kept.append(dict(vars(layer))))[0]
    )
    monkeypatch.setattr(fc.Layer, "update", rebinding)
    with pytest.raises(AssertionError, match=r"a row is off.*replay$"):
        stateful.live("prepare", 1, "block", sampled_rig.device, 6)


@pytest.mark.parametrize("centre", [0.0, 0.8, 7.0])
@pytest.mark.parametrize("replay", [False, True])
def test_a_bias_that_arrives_after_the_warm_up(computing_rig, centre, replay, request):
    if centre < 7:  # The largest is the one that every build's own routing gets wrong.
        request.getfixturevalue("sampled_rig")
    case, device = cases.DEEPSEEK.but(tokens=48), computing_rig.device
    bias = centre + 0.03 * torch.randn(256, generator=problems.generator(0)).to(device)
    call = call_for(case, device, bias=bias)
    live = torch.zeros_like(bias)
    ids = torch.zeros_like(call.ids, dtype=torch.int16) if replay else None
    call.through_drop_in(routing_bias=live, routing_replay_out=ids)
    live.data.copy_(bias)
    oracle.assert_right(
        call.through_drop_in(routing_bias=live, routing_replay_out=ids), call.expected
    )
    assert ids is None or ids.sort().values.tolist() == call.ids.sort().values.tolist()


def test_the_variable_opts_out_and_the_defect_is_then_warned_of(computing_rig, monkeypatch):
    if computing_rig.version != "0.7.8":
        pytest.skip("older builds have other defects that rule this routing out")
    monkeypatch.setenv("FI_COMPAT_ROUTING", "native")
    bias = 7 + 0.03 * torch.randn(256, generator=problems.generator(0)).to(computing_rig.device)
    call = call_for(cases.DEEPSEEK.but(tokens=48), computing_rig.device, bias=bias)
    warning = "grouped-bias-rounded.*Without FI_COMPAT_ROUTING=native"
    with pytest.warns(fc.FiCompatWarning, match=warning):
        assert not oracle.is_right(call.through_drop_in(), call.expected)
    pre_routed = call_for(cases.SMALL.but("pre-routed"), computing_rig.device)
    oracle.assert_right(pre_routed.through_drop_in(), pre_routed.expected)


def kill(gate_up, *rest):
    gate_up.view(torch.uint8)[::4] = 0


def died_after_a_call(device):
    """Return the call for the dead weights, with them in the tensors of the live ones."""
    live = call_for(cases.SMALL, device)
    live.through_drop_in()
    dead = call_for(cases.SMALL, device, stored=live.stored.changed(kill))
    live.arguments["gemm1_weights"].data.copy_(dead.arguments["gemm1_weights"])
    dead.arguments = live.arguments
    return dead


def test_blocks_that_die_in_place_are_right_and_then_planned_for(nan_rig):
    call = died_after_a_call(nan_rig.device)
    oracle.assert_right(call.through_drop_in(), call.expected)
    before = nan_rig.native.calls
    with pytest.warns(fc.FiCompatWarning, match="these weights have all-zero blocks"):
        oracle.assert_right(call.through_drop_in(), call.expected)
    if nan_rig.level == "hopper":  # Only there can Triton take over, and hand back.
        assert nan_rig.native.calls == before
        live = call_for(cases.SMALL, "cuda")
        call.arguments["gemm1_weights"].data.copy_(live.arguments["gemm1_weights"])
        fused_moe.replan()
        oracle.assert_right(call.through_drop_in(), live.expected)
        assert nan_rig.native.calls > before


def test_without_the_repair_they_give_nan(nan_rig, monkeypatch):
    monkeypatch.setattr(Repair, "__call__", lambda *arguments: None)
    assert died_after_a_call(nan_rig.device).through_drop_in().isnan().any()


def test_weights_of_zeros_do_not_lose_a_layer_to_triton(nan_rig):
    call = call_for(cases.SMALL, nan_rig.device)
    zeros = torch.zeros_like(call.arguments["gemm1_weights"])
    for _ in range(3):
        before = nan_rig.native.calls
        assert not call.through_drop_in(gemm1_weights=zeros).any()
        assert nan_rig.native.calls > before


def test_tiny_scales_are_checked_when_they_arrive(sampled_rig, monkeypatch):
    """The planted defect is the reported one: such blocks alone are inaccurate."""

    def inaccurate_when_tiny(value):
        is_scale = isinstance(value, torch.Tensor) and value.dtype == torch.float32
        return (
            torch.where(value < 1e-7, 2 * value, value) if is_scale and value.ndim == 3 else value
        )

    rig, router = sampled_rig, fc.SoftmaxRouter(2)
    stored = problems.experts(32, 256, 128, "block", rig.device)
    tiny = stored.changed(lambda gate_up, _, down, down_scale: down_scale[21].fill_(1e-8)).weights()
    assert fc.prepare(tiny, router, self_check=True).plan.backend == "trtllm"
    monkeypatch.setattr(rig.native, "module", planted(rig.native.module, inaccurate_when_tiny))
    layer = fc.prepare(stored.weights(), router, self_check=True)
    with pytest.raises(fc.FiCompatError, match="expert 21 of this rank, which has very small"):
        layer.update(tiny)
    with pytest.raises(fc.FiCompatError, match="expert 21 of this rank"):
        fc.prepare(tiny, router, "trtllm", self_check=True)
    unaimed = dataclasses.replace(DEFECTS["tiny-scales"], spoils=lambda call: False)
    monkeypatch.setitem(DEFECTS, "tiny-scales", unaimed)
    assert fc.prepare(tiny, router, "trtllm", self_check=True).plan.backend == "trtllm"


@pytest.mark.parametrize("format", ["block", *OTHER_FORMATS])
def test_a_state_dict_has_the_checkpoint_s_bits(rig, format):
    """The sizes are ragged where the format allows it, so that padding is undone too."""
    needs(rig, format)
    sizes = {"block": (256, 256), "static": (512, 192), "per-tensor": (256, 256)}
    stored = problems.experts(8, *sizes.get(format, (352, 160)), format, rig.device)
    weights = stored.changed(kill).weights()
    module = fc.Experts(weights, fc.SoftmaxRouter(2), "trtllm")
    for name, saved in module.state_dict().items():
        given = getattr(weights, name).cpu()
        assert (saved.shape, saved.dtype) == (given.shape, given.dtype)
        assert torch.equal(
            saved.cpu().reshape(-1).view(torch.uint8), given.reshape(-1).view(torch.uint8)
        )


@pytest.mark.parametrize(
    "case", [cases.SMALL.but(experts=16), cases.DEEPSEEK.but(tokens=20)], ids=str
)
def test_mapped_ranks_sum_to_the_whole(computing_rig, case):
    placements.check_ranks_sum_to_the_whole(case, computing_rig.device, backend="trtllm")


@pytest.mark.parametrize("case", [cases.SMALL, cases.LLAMA4.but(tokens=20)], ids=str)
def test_ids_of_any_width(computing_rig, case):
    placements.check_widths(case, computing_rig.device, backend="trtllm")


@pytest.mark.parametrize("case", [cases.SMALL, cases.DEEPSEEK], ids=str)
def test_the_chosen_ids_come_back(computing_rig, case):
    placements.check_chosen_ids(case, computing_rig.device, backend="trtllm")


def test_what_needs_our_router_is_refused_under_named_native_routing(rig):
    weights = problems.experts(8, 256, 128, "block", rig.device).weights()
    with pytest.raises(fc.UnsupportedError, match="a range of experts, not a map"):
        fc.prepare(weights, fc.SoftmaxRouter(2), routing="native", expert_map=range(8))
    layer = fc.prepare(weights, fc.SoftmaxRouter(2), routing="native")
    x, ids = problems.activations(3, 256, rig.device), torch.zeros(3, 2, dtype=torch.int32)
    with pytest.raises(fc.InputError, match='prepared with routing="native"'):
        fc.fp8_moe(x, layer, router_logits=x[:, :8], topk_ids_out=ids.to(rig.device))


def test_an_out_that_overlaps_the_input_of_a_later_chunk(computing_rig, monkeypatch):
    monkeypatch.setattr(workarounds, "_MAX_GRID_TILES", 48)  # At most 32 tokens a call.
    placements.check_overlaps(cases.SMALL.but(tokens=70), computing_rig.device, backend="trtllm")
