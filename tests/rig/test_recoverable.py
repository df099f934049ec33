import pytest
import torch

import fi_compat as fc
from fi_compat.integrations.recoverable import RecoverableLayer
from tests import problems


def kill_an_expert(gate_up, gate_up_scale, down, down_scale):
    gate_up.view(torch.uint8)[2] = 0


@pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
@pytest.mark.parametrize(("format", "inner"), [("block", 256), ("static", 192)])
def test_repacked_weights_come_back_without_being_kept(rig, format, inner):
    stored = problems.experts(8, 256, inner, format, rig.device).changed(kill_an_expert)
    weights = stored.weights()
    held = RecoverableLayer(weights, fc.Router(2), "trtllm")
    assert held.layer._pack.w1.data_ptr() != weights.gate_up.data_ptr()
    for name, repacked in ("gate_up", held._gate_up), ("down", held._down):
        kept = {expert for expert, each in enumerate(repacked._sources) if torch.is_tensor(each)}
        assert kept <= {2}
        recovered, original = getattr(held.weights(), name), getattr(weights, name)
        assert torch.equal(recovered.view(torch.uint8), original.view(torch.uint8))
