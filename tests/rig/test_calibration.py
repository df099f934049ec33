"""Experts that calibration never saw at work, on the kernels that use calibrated scales."""

from dataclasses import replace

import pytest
import torch

import fi_compat as fc
from tests.rig.known_gaps import is_among
from tests.support import dense, oracle, problems

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
EXPERTS, HIDDEN, INNER, UNSEEN = 8, 512, 128, 2
ROUTER = fc.SoftmaxRouter(1)
X = problems.activations(8, HIDDEN)


@pytest.fixture(params=["per-tensor", "nvfp4"])
def format(request):
    return request.param


def calibrated(format, device, size=1.0):
    """One expert's gate and up are `size` times as large as the others'."""
    random = problems.generator(0)
    gate_up = torch.randn(EXPERTS, 2 * INNER, HIDDEN, generator=random) / HIDDEN**0.5
    down = torch.randn(EXPERTS, HIDDEN, INNER, generator=random) / INNER**0.5
    gate_up[UNSEEN] *= size
    gate, up = (X.float() @ gate_up.mT).chunk(2, -1)
    inner = (torch.nn.functional.silu(gate) * up).abs().amax((1, 2))
    largest = 448 * 6 if format == "nvfp4" else 448
    return replace(
        dense.KINDS[format].quantize(gate_up.to(device), down.to(device)),
        input_scale=(X.float().abs().max() / largest).to(device),
        down_input_scale=(inner / largest).to(device),
    )


def unseen(weights, name="down_input_scale", experts=UNSEEN, value=1e-30):
    scale = getattr(weights, name).expand(EXPERTS).clone()
    scale[experts] = value
    return replace(weights, **{name: scale})


def miss(layer, weights):
    """The worst row's error, with every token sent to the expert that was not seen."""
    device = weights.down.device
    logits = torch.zeros(len(X), EXPERTS, device=device)
    logits[:, UNSEEN] = 9
    mix, ids = ROUTER.select_experts(logits)
    x = X.to(device)
    is_module = isinstance(layer, fc.Experts)
    got = (
        layer(x, router_logits=logits) if is_module else fc.fp8_moe(x, layer, router_logits=logits)
    )
    return oracle.relative_errors(got.cpu(), dense.output(weights, X, ids.cpu(), mix.cpu()))[1]


@pytest.mark.parametrize("size", [1e-3, 1.0, 30.0])
def test_it_stays_on_flashinfer_and_is_as_right_as_if_calibrated(sampled_rig, format, size):
    sound = calibrated(format, sampled_rig.device, size)
    updated = fc.prepare(sound, ROUTER, "trtllm")
    usual = miss(updated, sound)
    assert usual < (0.3 if format == "nvfp4" else 0.15)
    updated.update(unseen(sound))
    assert miss(updated, sound) < 1.25 * usual
    assert miss(fc.prepare(unseen(sound), ROUTER, "trtllm"), sound) < 1.25 * usual


@pytest.mark.parametrize("name", ["input_scale", "down_input_scale"])
def test_with_no_scale_to_go_by_another_backend_runs_it(sampled_rig, format, name):
    sound = calibrated(format, sampled_rig.device)
    layer = fc.prepare(sound, ROUTER, "trtllm")
    before, lost = miss(layer, sound), unseen(sound, name, slice(None))
    if format == "per-tensor" and is_among(sampled_rig.version, "<0.5.3"):
        assert "static-scales-unused" in str(layer.plan)  # The block kernel runs the weights.
        layer.update(lost)
        assert miss(layer, sound) == before < 0.15
        return
    with pytest.raises(fc.FiCompatError, match=f"^{name} is 1e-30 .* would lose their output"):
        layer.update(lost)
    assert miss(layer, sound) == before
    with pytest.raises(fc.FiCompatError, match="would lose their output"):
        fc.prepare(lost, ROUTER, "trtllm")
    dynamic = "auto" if sampled_rig.level == "hopper" else "reference"  # Triton needs a GPU.
    assert miss(fc.prepare(lost, ROUTER, dynamic), sound) < 0.15
    assert fc.prepare(sound, ROUTER).plan.backend == "trtllm"  # It costs no other layer.


@pytest.mark.parametrize("value", [1e-30, 1e-10])
def test_a_write_to_that_expert_alone_keeps_its_output(sampled_rig, format, value):
    sound = calibrated(format, sampled_rig.device)
    module = fc.Experts(unseen(sound, value=value), ROUTER, "trtllm")
    before = miss(module, sound)
    module.down.data[UNSEEN] = sound.down[UNSEEN]
    assert miss(module, sound) == before < 0.3
