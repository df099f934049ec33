import pytest
import torch

import fi_compat as fc
from tests.support import cases, oracle, problems


@pytest.mark.parametrize("case", cases.ROUTINGS[:22], ids=str)
def test_selection_alone(case):
    bias = problems.bias_for(case.rule, case.experts)
    logits = problems.logits_for(case.rule, 50, case.experts, bias)
    weights, ids = problems.router_for(case.rule, bias).select_experts(logits.view(2, 25, -1))
    assert (weights.dtype, ids.dtype, ids.shape) == (torch.float32, torch.int32, weights.shape)

    def dense(weights, ids):
        return torch.zeros_like(logits).scatter(1, ids.view(50, -1).long(), weights.view(50, -1))

    torch.testing.assert_close(
        dense(weights, ids), dense(*oracle.route(case.rule, logits, bias)[:2])
    )


@pytest.mark.parametrize("filler", [torch.nan, torch.inf, -torch.inf, 0.0])
@pytest.mark.parametrize("router", [fc.SoftmaxRouter(4), fc.SigmoidRouter(4, None, 4, 2)], ids=repr)
def test_any_row_gives_distinct_ids_and_ties_go_to_the_lowest(router, filler):
    assert router.select_experts(torch.full((1, 16), filler))[1].tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.SoftmaxRouter(0), "top_k is 0"),
        (lambda: fc.SoftmaxRouter(2.0), "top_k is 2.0"),
        (lambda: fc.SoftmaxRouter(2, "no"), "renormalize is 'no'"),
        (lambda: fc.SigmoidRouter(2, scale=float("nan")), "scale is nan"),
        (lambda: fc.SigmoidRouter(2, n_group=2, topk_group=3), "topk_group is 3"),
        (lambda: fc.SigmoidRouter(2, torch.zeros(1, 8)), "bias has shape"),
        (lambda: fc.SoftmaxRouter(9).select_experts(torch.zeros(1, 8)), "top_k is 9"),
        (lambda: fc.Router(2).select_experts(torch.zeros(1, 8)), "Override select_experts"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(fc.FiCompatError, match=message):
        make()
