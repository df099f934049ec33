import pytest
import torch

import fi_compat as fc
from tests.rig.trained_layer import PATH
from tests.support import oracle, problems


@pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
@pytest.mark.parametrize("routing", ["native", "external"])
def test_trained_weights_and_real_input(rig, routing):
    if rig.level != "hopper" or not PATH.exists():
        pytest.skip("for the hopper level, after python -m tests.rig.trained_layer")
    saved = torch.load(PATH, map_location="cuda")
    stored, x, logits = problems.Experts("block", saved["weights"], {}), saved["x"], saved["logits"]
    # Real bf16 logits have ties, which go to the lower id.
    ranked = logits.float().sort(dim=-1, descending=True, stable=True)
    weights, ids = ranked.values[:, :8].softmax(-1), ranked.indices[:, :8]
    expected = oracle.experts(x, *stored.dense, ids, weights)

    layer = fc.prepare(
        stored.weights(), fc.SoftmaxRouter(8), "trtllm", routing=routing, self_check=True
    )
    got = fc.fp8_moe(x, layer, router_logits=logits)
    print(
        f"trained layer, {len(x)} tokens, {routing}: errors", oracle.relative_errors(got, expected)
    )
    oracle.assert_right(got, expected)
