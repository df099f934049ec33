import pytest
import torch

from fi_compat.numerics import microscaling
from tests.support import dense, oracle, problems


def test_every_byte_decodes_low_nibble_first():
    packed = torch.arange(256)
    expected = torch.stack([dense.FP4[packed % 16], dense.FP4[packed // 16]], -1).flatten()
    assert torch.equal(microscaling.decode_e2m1(packed.to(torch.uint8)), expected)


def test_fp4_rounds_to_the_nearest_with_ties_to_even_and_saturates():
    values = torch.arange(-128, 128) / 16
    distance = (values[:, None] - dense.FP4).abs() + 1e-3 * (torch.arange(16) % 2)
    rounded = microscaling.decode_e2m1(microscaling.encode_e2m1(values))
    assert torch.equal(rounded, dense.FP4[distance.argmin(1)])


@pytest.mark.parametrize(
    ("largest", "byte"), [(448, 127), (448.1, 128), (224, 126), (0, 0), (3e38, 247)]
)
def test_mxfp8_takes_the_least_scale_that_fits(largest, byte):
    values, scales = microscaling.quantize_mxfp8(torch.full((32,), float(largest)))
    assert scales.tolist() == [byte]
    restored = microscaling.dequantize_mx(values, scales)[0].item()
    assert restored == pytest.approx(largest, rel=0.07)


def through_mxfp8(x):
    return microscaling.dequantize_mx(*microscaling.quantize_mxfp8(x))


def through_nvfp4(x):
    return microscaling.dequantize_nvfp4(*microscaling.quantize_nvfp4(x, 0.002), 0.002)


@pytest.mark.parametrize(("through", "bound"), [(through_mxfp8, 0.04), (through_nvfp4, 0.13)])
def test_activations_survive_and_a_bad_value_stays_in_its_group(through, bound):
    x = torch.randn(2, 3, 256, generator=problems.generator(0)).bfloat16()
    x[0, 1] = 0
    assert oracle.relative_errors(through(x), x)[1] < bound
    assert through(x[:, :0]).shape == (2, 0, 256)
    assert through(x.to("meta")).shape == x.shape  # Reading a value would raise.
    x[1, :2, 0] = torch.tensor([torch.nan, -torch.inf])
    spoilt = through(x).isnan()
    assert spoilt[1, :2, 0].all()
    assert not spoilt[..., 32:].any()
    assert not spoilt[0].any()
