"""The Hopper kernel on a GPU. test_triton.py holds its cases to the oracle."""

import dataclasses
from unittest import mock

import pytest
import torch

import fi_compat as fc
from tests.kernels import extreme_cases
from tests.kernels.hopper_cases import HOPPER_CASES
from tests.support import cases, graphs, oracle, problems, stalls

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")]


@pytest.fixture
def check_same_bits():
    """Give it a function that prepares a layer and returns an output, to run with both kernels."""
    from fi_compat.kernels.common import configs
    from fi_compat.kernels.sm90 import driver

    if torch.cuda.get_device_capability() != (9, 0) or driver.hindrance():
        pytest.skip("needs Hopper, and NVRTC")

    def check(run):
        real = driver.Function.launch
        with mock.patch.object(
            driver.Function, "launch", autospec=True, side_effect=real
        ) as launch:
            got = run()
            launches = launch.call_count
            with mock.patch.object(configs, "suits_hopper_kernel", return_value=False):
                portable = run()
        assert 0 < launches == launch.call_count
        torch.testing.assert_close(got, portable, rtol=0, atol=0, equal_nan=True)

    return check


@pytest.mark.parametrize("case", HOPPER_CASES, ids=str)
def test_it_gives_the_bits_of_the_portable_kernels(case, check_same_bits):
    check_same_bits(lambda: cases.run(case, "cuda", backend="triton", self_check=False)[1])


@pytest.mark.parametrize("gate", [-3.4, -16, -40])
def test_it_gives_those_bits_where_gates_are_low(gate, check_same_bits):
    case = extreme_cases.SMALL.but(tokens=300, inner=256)
    check_same_bits(lambda: extreme_cases.check_gates_near(case, gate, "cuda"))


def test_a_bias_after_the_second_gemm(check_same_bits):
    stored = problems.experts(32, 256, 128, "block", "cuda").weights()
    weights = dataclasses.replace(stored, down_bias=torch.randn(32, 256, device="cuda"))
    x, logits = problems.activations(500, 256, "cuda", 0), torch.randn(500, 32, device="cuda")

    def run():
        layer = fc.prepare(weights, fc.SoftmaxRouter(4), "triton", self_check=False)
        return fc.fp8_moe(x, layer, router_logits=logits)

    check_same_bits(run)


def test_a_single_quantised_token_may_have_any_stride(check_same_bits):
    """It counts as contiguous, but the TMA unit would refuse it."""

    def run():
        layer, batch = graphs.layer_for(cases.SMALL, "cuda", self_check=False, batch_invariant=True)
        inputs = batch(1, 0)[0]
        values, scale, _ = problems.quantized(inputs.pop("x"), "block", 1.5)
        x = values.as_strided(values.shape, (1, 1))
        return fc.fp8_moe(x, layer, x_scale=scale, **inputs)

    check_same_bits(run)


@pytest.mark.parametrize("inner", [256, 1024])
def test_no_row_is_read_before_it_is_written(inner, check_same_bits):
    """With few experts the second GEMM must wait for the first. The last batch's rows lie there."""

    def run():
        case = cases.SMALL.but(experts=8, hidden=1024, inner=inner)
        layer, _ = graphs.layer_for(case, "cuda", backend="triton", self_check=False)
        torch.manual_seed(0)
        sums = []
        for tokens in [9, 70, 300, 1100] * 100:
            x = torch.randn(tokens, case.hidden, dtype=torch.bfloat16, device="cuda")
            out = fc.fp8_moe(x, layer, router_logits=torch.randn(tokens, 8, device="cuda"))
            sums.append(out.view(torch.int16).sum())
        return torch.stack(sums)

    check_same_bits(run)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("stage", ["compile_file", "Function", "tensor_map"])
def test_its_failure_leaves_the_portable_kernels(stage, ahead, monkeypatch, compiling_ahead):
    from fi_compat.kernels.sm90 import driver, kernel

    if torch.cuda.get_device_capability() != (9, 0) or driver.hindrance():
        pytest.skip("needs Hopper, and NVRTC")
    if not ahead:
        monkeypatch.setattr("fi_compat.backends.precompile.compile_all", lambda *args: None)
    monkeypatch.setattr(kernel, "loaded", kernel.Loaded)
    monkeypatch.setattr(kernel, "compiled", kernel.compiled.__wrapped__)
    monkeypatch.setattr(driver, stage, mock.Mock(side_effect=RuntimeError("planted")))

    def prepare_and_run():
        layer, batch = graphs.layer_for(cases.SMALL, "cuda", self_check=False)
        inputs, expected = batch(300, 0)
        with stalls.compilations() as late:
            oracle.assert_right(fc.fp8_moe(layer=layer, **inputs, out=inputs["x"]), expected)
        assert not (ahead and late)
        return layer

    with pytest.warns(fc.FiCompatWarning, match="slower kernels.*planted"):
        assert prepare_and_run().plan.backend == "triton"


def test_it_ends_while_other_work_holds_the_gpu(check_same_bits):
    """Its clusters then start one by one, and none may wait for one that has not started."""
    matrix, other = torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream(priority=-1)

    def run():
        layer, batch = graphs.layer_for(cases.SMALL, "cuda", backend="triton", self_check=False)
        inputs, outputs = batch(1500, 0)[0], []
        for _ in range(30):
            with torch.cuda.stream(other):
                matrix[:512] @ matrix
            outputs.append(fc.fp8_moe(layer=layer, **inputs))
        return torch.stack(outputs)

    check_same_bits(run)
