"""The Hopper kernel on a GPU. test_triton.py holds its cases to the oracle."""

import dataclasses
import shutil
from unittest import mock

import pytest
import torch

import fi_compat as fc
from fi_compat.spec import LayerSpec, Routing, gpus
from fi_compat.spec.layouts import Layout
from fi_compat.tensors import Batch, as_stored
from fi_compat.weights import format_of
from tests.kernels import extreme_cases
from tests.kernels.hopper_cases import FP4_VARIANTS, FP8_VARIANTS, HOPPER_CASES
from tests.support import cases, graphs, oracle, problems, stalls

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")]


@pytest.fixture
def with_both():
    """Give it a function that prepares a layer and returns an output, to run with both kernels."""
    from fi_compat.kernels.common import configs
    from fi_compat.kernels.sm90 import driver

    if torch.cuda.get_device_capability() != (9, 0) or driver.hindrance():
        pytest.skip("needs Hopper, and NVRTC")

    def both(run):
        real = driver.Function.launch
        with mock.patch.object(
            driver.Function, "launch", autospec=True, side_effect=real
        ) as launch:
            got = run()
            launches = launch.call_count
            with mock.patch.object(configs, "suits_hopper_kernel", return_value=False):
                portable = run()
        assert 0 < launches == launch.call_count
        return got, portable

    return both


@pytest.fixture
def check_same_bits(with_both):
    return lambda run: torch.testing.assert_close(*with_both(run), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", FP8_VARIANTS + FP4_VARIANTS, ids=str)
def test_each_variant_is_far_closer_to_the_portable_kernels_than_rounding_is(case, with_both):
    """The two differ in last bits, which now and then round an intermediate value the other way."""
    both = with_both(lambda: cases.run(case, "cuda", False, backend="triton", self_check=False)[1])
    overall, row = oracle.relative_errors(*both)
    assert overall <= (0.002 if case in FP4_VARIANTS else 0.02)
    assert row <= (0.01 if case in FP4_VARIANTS else 0.08)


@pytest.mark.parametrize("tokens", [10, 300])
def test_both_kernels_keep_a_long_sum_of_one_sign(tokens, with_both):
    case = extreme_cases.SMALL.but(format="per-channel", tokens=tokens)
    overall, _ = oracle.relative_errors(
        *with_both(lambda: extreme_cases.check_one_sign(case, "cuda"))
    )
    assert overall <= 0.04


@pytest.mark.parametrize("activation", [cases.GPT_OSS, cases.STEP, cases.RELU2], ids=str)
@pytest.mark.parametrize("format", ["per-channel", "mxfp4"])
def test_no_limit_hides_nan(format, activation, with_both):
    stored = problems.experts(32, 256, 128, format, "cuda", activation)
    x, logits = problems.activations(100, 256, "cuda", 0), torch.randn(100, 32, device="cuda")
    x[5, 17] = torch.nan

    def run():
        layer = fc.prepare(stored.weights(), fc.SoftmaxRouter(4), "triton", self_check=False)
        return fc.fp8_moe(x, layer, router_logits=logits)

    for out in with_both(run):
        assert out.isnan().sum(1).tolist() == [256 * (row == 5) for row in range(100)]


@pytest.mark.parametrize("format", ["block", "static", "per-channel", "nvfp4"])
def test_a_drop_in_layer_may_have_its_up_rows_first(format, with_both):
    from fi_compat.backends.triton.runner import TritonRunner

    stored, rule = problems.experts(8, 384, 256, format, "cuda"), oracle.Rule("Renormalize", 2)
    tensors = as_stored(stored.weights(), None)
    swapped = {
        name: each.view(torch.uint8).roll(each.shape[1] // 2, 1).view(each.dtype)
        if each.itemsize == 1
        else each.roll(each.shape[1] // 2, 1)
        for name in ("values", "scale")
        if (each := getattr(tensors.first, name)) is not None
    }
    tensors = tensors._replace(first=tensors.first._replace(**swapped))
    sizes = format_of(stored.weights()), 8, 8, 0, 384, 256, Routing("softmax", 2, True)
    spec = LayerSpec(*sizes, layout=Layout(up_first=True), drop_in=True)
    x = problems.activations(70, 384, "cuda", 0)
    weights, ids, _ = oracle.route(rule, problems.logits_for(rule, 70, 8, device="cuda"))
    batch = Batch(x, None, None, ids, weights)
    for out in with_both(lambda: TritonRunner(spec, gpus.current())(tensors, batch, None)):
        oracle.assert_right(out, oracle.experts(x, *stored.dense, ids, weights))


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


@pytest.mark.parametrize(("format", "inner"), [("per-channel", 1040), ("nvfp4", 288)])
def test_batches_in_any_order_give_the_same_bits(format, inner, with_both):
    """Rows, scales or factors that were left from the last batch, or read early, would show."""

    def run():
        case = cases.SMALL.but(experts=8, hidden=1120, inner=inner, format=format)
        layer, batch = graphs.layer_for(case, "cuda", backend="triton", self_check=False)
        batches = [batch(tokens, tokens)[0] for tokens in (9, 70, 300, 1100)]
        first = [fc.fp8_moe(layer=layer, **each) for each in batches]
        order = torch.randint(4, (400,), generator=problems.generator(0)).tolist()
        return all(torch.equal(fc.fp8_moe(layer=layer, **batches[n]), first[n]) for n in order)

    assert with_both(run) == (True, True)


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


def test_no_queue_is_overwritten_before_it_is_read(with_both, monkeypatch, tmp_path):
    """Four-bit layers keep their queues under the last results. Here one expert reads its late."""
    from fi_compat.kernels.sm90 import kernel

    sources = shutil.copytree(kernel.SOURCE.parent, tmp_path / "sm90")
    scheduling, reading = sources / "scheduling.cuh", "list_pairs(item.pairs,"
    delay = "for (int n = 0; item.expert == 0 && n < 100; n++) __nanosleep(100'000);"
    before, after = scheduling.read_text().split(reading)
    scheduling.write_text(before + delay + reading + after)
    monkeypatch.setattr(kernel, "SOURCE", sources / kernel.SOURCE.name)
    monkeypatch.setattr(kernel, "loaded", kernel.Loaded)
    monkeypatch.setattr(kernel, "compiled", kernel.compiled.__wrapped__)

    case = cases.SMALL.but(tokens=200, format="nvfp4")
    both = with_both(lambda: cases.run(case, "cuda", False, backend="triton", self_check=False)[1])
    assert oracle.relative_errors(*both)[1] <= 0.01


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
    monkeypatch.setattr(kernel.cache, "cached", lambda description, compile: compile())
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
