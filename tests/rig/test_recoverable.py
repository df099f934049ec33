import pytest
import torch

import fi_compat as fc
from fi_compat.backends.tensors import as_stored
from fi_compat.integrations.recoverable import RecoverableLayer
from fi_compat.layer.preparation import bind_weights
from tests import cases, problems
from tests.rig.matrix import PINS


def kill_an_expert(gate_up, gate_up_scale, down, down_scale):
    gate_up.view(torch.uint8)[2] = 0


@pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
@pytest.mark.parametrize(("format", "inner"), [("block", 256), ("static", 192)])
def test_repacked_weights_come_back_without_being_kept(rig, format, inner):
    stored = problems.experts(8, 256, inner, format, rig.device).changed(kill_an_expert)
    weights = stored.weights()
    held = RecoverableLayer(weights, fc.Router(2), "trtllm")
    assert held.is_repacked
    assert held._altered.keys() == ({2} if "zero-block-nan" in str(held.layer.plan) else set())
    for name in ("gate_up", "down"):
        recovered, original = getattr(held.weights(), name), getattr(weights, name)
        assert torch.equal(recovered.view(torch.uint8), original.view(torch.uint8))


@pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
@pytest.mark.parametrize("format", ["block", "static", "per-tensor", *cases.ROW_SCALED_FORMATS])
def test_unload_inverts_load(rig, format):
    """The sizes are ragged where the format allows it, so that padding is undone too."""
    if not PINS[rig.version].has(format):
        pytest.skip("this build has no such kernel")
    sizes = {"block": (256, 256), "static": (512, 128), "per-tensor": (256, 256)}.get(
        format, (352, 160)
    )
    weights = problems.experts(8, *sizes, format, rig.device).weights()
    executor, loaded = bind_weights(weights, fc.SoftmaxRouter(2), "trtllm")
    unloaded = executor.backend.unload(executor.choice.assessment, executor.spec, loaded)
    assert not torch.equal(_bits(loaded.first.values), _bits(weights.gate_up))
    for got, stored in zip(unloaded.flat(), as_stored(weights, None).flat(), strict=True):
        assert got is stored is None or torch.equal(_bits(got), _bits(stored))


def _bits(tensor):
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
