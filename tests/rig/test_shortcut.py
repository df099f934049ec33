"""Ready input goes straight to FlashInfer. Input that only looks ready must not."""

import pytest
import torch

import fi_compat as fc
from fi_compat.backends.trtllm.runner import TrtllmRunner
from tests.support import cases
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import assert_right

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
# As many tokens as blocks, so that scales which lie the other way have the same shape.
CASE = cases.SMALL.but("bf16-logits", tokens=4, hidden=512)
X, SCALE, LOGITS = "hidden_states", "hidden_states_scale", "routing_logits"


def by_columns(tensor):
    return tensor.T.contiguous().T


def shifted(tensor):
    storage = tensor.new_empty(tensor.numel() + 1)
    return storage[1:].view(tensor.shape).copy_(tensor)


def tracked(tensor):
    return tensor.clone().requires_grad_()


@pytest.fixture(params=["fp8_moe", "drop-in"])
def entry(request, computing_rig):
    """A call, and a function that makes it with some arguments replaced."""
    if fc.probe().markers["zero-block-nan"]:
        pytest.skip("on this build no input is ready")
    call = call_for(CASE, computing_rig.device)
    if request.param == "drop-in":
        return call, call.through_drop_in
    layer = fc.prepare(call.stored.weights(), fc.SoftmaxRouter(CASE.rule.top_k), "trtllm")

    def run(**changes):
        given = call.arguments | changes
        return fc.fp8_moe(given[X], layer, router_logits=given[LOGITS], x_scale=given[SCALE].T)

    return call, run


def test_ready_input_skips_the_general_path(entry, monkeypatch):
    call, run = entry
    monkeypatch.setattr(TrtllmRunner, "__call__", None)
    assert_right(run(), call.expected)
    assert_right(run(**{SCALE: shifted(call.arguments[SCALE])}), call.expected)


@pytest.mark.parametrize("change", [by_columns, shifted, tracked])
@pytest.mark.parametrize("name", [X, SCALE, LOGITS])
def test_the_same_values_give_the_same_result_however_they_lie(entry, name, change):
    call, run = entry
    got = run(**{name: change(call.arguments[name])})
    assert not got.requires_grad
    assert_right(got, call.expected)


@pytest.mark.parametrize("name", [X, SCALE, LOGITS])
def test_a_wrong_shape_or_type_gets_our_error(entry, name):
    call, run = entry
    run()
    for wrong in (call.arguments[name][:2], call.arguments[name].to(torch.float64)):
        with pytest.raises(fc.FiCompatError, match="expected"):
            run(**{name: wrong})


@pytest.mark.parametrize(
    "name", ["routing_bias", "gemm1_weights_scale", "gemm2_weights", "gemm2_weights_scale"]
)
def test_a_known_layer_s_ready_call_is_checked_as_its_first_was(computing_rig, name):
    call = call_for(cases.DEEPSEEK, computing_rig.device)
    call.through_drop_in()
    before = computing_rig.native.calls
    with pytest.raises(fc.FiCompatError, match=f"{name} has shape"):
        call.through_drop_in(**{name: call.arguments[name][:8]})
    assert computing_rig.native.calls == before
