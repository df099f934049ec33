import re

import pytest
import torch

import fi_compat as fc
from tests import oracle, problems

W1, S1, W2, S2 = problems.experts(4, 256, 128).tensors
ONE = torch.tensor(1.0)


@pytest.mark.parametrize(
    "kind", [fc.BlockFp8Weights, fc.PerTensorFp8Weights, fc.PerChannelFp8Weights]
)
def test_quantize_stays_close_and_survives_zeros(kind):
    random = problems.generator(0)
    gate_up, down = (
        torch.randn(3, 256, 384, generator=random),
        torch.randn(3, 384, 128, generator=random),
    )
    gate_up[:, :128] *= 1e-6  # Would vanish under a scale shared with up.
    down[1] = 0
    weights = kind.quantize(gate_up, down, num_experts=8, expert_offset=5)
    assert (weights.num_experts, weights.expert_offset) == (8, 5)
    for values, scales, original in (
        (weights.gate_up, weights.gate_up_scale, gate_up),
        (weights.down, weights.down_scale, down),
    ):
        for expert, matrix in enumerate(original):
            assert (
                oracle.relative_errors(problems.Dequantized(values, scales)[expert], matrix)[1]
                < 0.04
            )


def test_a_single_per_tensor_scale_serves_every_expert():
    x, logits = problems.activations(3, 256), torch.randn(3, 4, generator=problems.generator(0))
    results = [
        fc.fp8_moe(x, fc.prepare(weights, fc.SoftmaxRouter(2)), router_logits=logits)
        for weights in (
            fc.PerTensorFp8Weights(W1, ONE / 512, W2, (ONE / 512).bfloat16().view(1)),
            fc.PerTensorFp8Weights(W1, torch.ones(4, 2) / 512, W2, torch.ones(4, 1, 1) / 512),
        )
    ]
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.BlockFp8Weights(W1.bfloat16(), S1, W2, S2), "gate_up has dtype torch.bfloat16"),
        (lambda: fc.BlockFp8Weights(W1[0], S1, W2, S2), "gate_up has shape [256, 256]"),
        (lambda: fc.BlockFp8Weights(W1, S1, W2.mT, S2), "down has shape [4, 128, 256]"),
        (lambda: fc.BlockFp8Weights(W1, S1, W2, S2.mT), "down_scale has shape [4, 1, 2]"),
        (lambda: fc.BlockFp8Weights(W1, None, W2, S2), "gate_up_scale must be a torch.Tensor"),
        (lambda: fc.BlockFp8Weights(W1, S1.to("meta"), W2, S2), "gate_up_scale is on meta"),
        (lambda: fc.BlockFp8Weights(W1[:, :128], S1, W2[..., :64], S2), "multiples of 128"),
        (lambda: fc.BlockFp8Weights(W1, S1, W2, S2, expert_offset=2), "past num_experts=4"),
        (lambda: fc.PerTensorFp8Weights(W1, S1, W2, ONE), "a single value or [4] or [4, 2]"),
        (lambda: fc.PerTensorFp8Weights(W1, ONE, W2, ONE, input_scale=ONE), "Only one of"),
        (lambda: fc.PerChannelFp8Weights(W1, S1, W2, S2), "one scale per row of gate_up"),
    ],
)
def test_bad_weights(make, message):
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        make()
