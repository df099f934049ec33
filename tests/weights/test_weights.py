import re
from dataclasses import replace

import pytest
import torch

import fi_compat as fc
from fi_compat.weights.base import check_values, sizes_of
from tests.support import dense, oracle, problems

W1, S1, W2, S2 = problems.experts(4, 256, 128).tensors
ONE = torch.tensor(1.0)
MX, NV = (kind.quantize(W1.float(), W2.float()) for kind in (fc.Mxfp8Weights, fc.Nvfp4Weights))


@pytest.mark.parametrize("format", dense.KINDS)
def test_quantize_stays_close_and_survives_zeros(format):
    random = problems.generator(0)
    gate_up, down = (
        torch.randn(3, 256, 384, generator=random),
        torch.randn(3, 384, 128, generator=random),
    )
    gate_up[:, :128] *= 1e-6  # Would vanish under a scale shared with up.
    down[1] = 0
    weights = dense.KINDS[format].quantize(gate_up, down, num_experts=8, expert_offset=5)
    assert (weights.num_experts, weights.expert_offset) == (8, 5)
    assert sizes_of(weights) == (3, 384, 128)
    # MXFP4's scale is a power of two, which leaves up to half of the four-bit range unused.
    bound = {"nvfp4": 0.13, "mxfp4": 0.16}.get(format, 0.04)
    for restored, original in zip(dense.matrices(weights), (gate_up, down), strict=True):
        assert oracle.relative_errors(restored, original)[1] < bound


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
        (lambda: fc.BlockFp8Weights(W1, S1.to("meta"), W2, S2), "is on the meta device"),
        (lambda: fc.BlockFp8Weights(W1[:, :128], S1, W2[..., :64], S2), "multiples of 128"),
        (lambda: fc.BlockFp8Weights(W1, S1, W2, S2, expert_offset=2), "past num_experts=4"),
        (lambda: fc.PerTensorFp8Weights(W1, S1, W2, ONE), "a single value or [4] or [4, 2]"),
        (lambda: fc.PerTensorFp8Weights(W1, ONE, W2, ONE, input_scale=ONE), "Only one of"),
        (lambda: fc.PerChannelFp8Weights(W1, S1, W2, S2), "one scale per row of gate_up"),
        (lambda: fc.Mxfp8Weights(W1, S1, W2, S2), "gate_up_scale has dtype torch.float32"),
        (lambda: replace(MX, down_scale=MX.down_scale.mT), "per 1 x 32 block of down"),
        (lambda: fc.Mxfp8Weights.quantize(W1[:, :32].float(), W2[..., :16].float()), "of 32"),
        (lambda: replace(NV, gate_up=W1), "expected torch.uint8"),
        (lambda: replace(NV, down=W2.view(torch.uint8)), "intermediate / 2]"),
        (lambda: replace(NV, down_global_scale=torch.ones(4, 2)), "a single value or [4]."),
        (lambda: replace(NV, input_scale=ONE), "Only one of"),
        (lambda: NV.quantize(W1.float(), W2.float(), sample=torch.ones(0, 256)), "one token"),
        (lambda: NV.quantize(W1.float(), W2.float(), sample=torch.zeros(256)), "all zeros"),
    ],
)
def test_bad_weights(make, message):
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        make()


def test_nvfp4_input_scales_just_fit_the_sample():
    gate_up = torch.ones(2, 32, 16) * torch.tensor([1.0, 2.0]).view(2, 1, 1)
    sample = torch.tensor([[2.0], [-3.0]]).expand(2, 16)
    weights = fc.Nvfp4Weights.quantize(gate_up, torch.ones(2, 16, 16), sample=sample)
    assert weights.input_scale * 6 * 448 == pytest.approx(3)
    assert (weights.down_input_scale * 6 * 448).tolist() == pytest.approx([32 * 32, 64 * 64])


def test_autocast_does_not_change_a_calibration():
    floats = torch.randn(3, 2, 32, 32, generator=torch.Generator().manual_seed(0))
    arguments = {"gate_up": floats[0], "down": floats[1, ..., :16], "sample": floats[2]}
    with torch.autocast("cpu"):
        got = fc.Nvfp4Weights.quantize(**arguments)
    assert torch.equal(got.down_input_scale, fc.Nvfp4Weights.quantize(**arguments).down_input_scale)


def test_e8m0_scales_are_kept_as_bytes():
    typed = replace(MX, down_scale=MX.down_scale.view(torch.float8_e8m0fnu))
    assert torch.equal(typed.down_scale, MX.down_scale)


@pytest.mark.parametrize(
    ("weights", "byte", "shown"), [(MX, 0xFF, "nan"), (NV, 0x7F, "nan"), (NV, 0xB8, "-1.0")]
)
def test_bad_scale_bytes_are_located(weights, byte, shown):
    check_values(weights)
    scale = weights.down_scale.clone()
    scale.view(torch.uint8)[1, 2, 3] = byte
    with pytest.raises(fc.FiCompatError, match=re.escape(f"down_scale[1, 2, 3] is {shown};")):
        check_values(replace(weights, down_scale=scale))
