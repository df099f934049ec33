"""The remedies for what only Blackwell would show, as far as FlashInfer's Python shows them."""

import dataclasses

import pytest
import torch

import fi_compat as fc
from fi_compat.spec import gpus
from fi_compat.versions import library
from fi_compat.versions.trtllm.defects import DEFECTS
from tests.support import cases, oracle, problems
from tests.support.flashinfer_calls import call_for
from tests.test_plan import ids

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
ROUTER = fc.SoftmaxRouter(2)


@pytest.fixture
def weights(rig):
    return problems.experts(8, 256, 128, "block", rig.device).weights()


@pytest.fixture
def keywords(rig, monkeypatch):
    """Those of each call to FlashInfer's own functions."""
    seen, find = [], library.function

    def watched(name):
        return lambda *leading, **named: (seen.append(named), find(name)(*leading, **named))[1]

    monkeypatch.setattr(library, "function", watched)
    return seen


def run(layer, tokens, device):
    x = torch.ones(tokens, 256, dtype=torch.bfloat16, device=device)
    return fc.fp8_moe(x, layer, router_logits=x[:, :8].cumsum(1))


@pytest.mark.parametrize("make", [fc.prepare, fc.Experts])
def test_hints_reach_flashinfer_or_the_plan_says_that_they_do_not(rig, weights, keywords, make):
    made = make(weights, ROUTER, enable_pdl=False, tune_max_num_tokens=512)
    made.update(weights)
    run(made if make is fc.prepare else made._holder.layer(), 3, rig.device)
    build, caveats = fc.probe(), ids(made.plan.caveats)
    has_limit = "tune_max_num_tokens" in build.parameters["trtllm_fp8_block_scale_moe"]
    assert keywords[-1]["enable_pdl"] is False
    assert keywords[-1].get("tune_max_num_tokens") == (512 if has_limit else None)
    assert ("tuning-limit-unused" in caveats) != has_limit
    assert ("pdl-partly-on" in caveats) == (
        tuple(map(int, rig.version.split(".")[:3])) < (0, 6, 14)
    )


def test_a_long_batch_runs_without_dependent_launch(rig, weights, keywords):
    layer = fc.prepare(weights, ROUTER)
    for tokens in (8192, 8193):
        run(layer, tokens, rig.device)
    assert [each.get("enable_pdl") for each in keywords] == [None, False]


def test_on_sm107_dependent_launch_is_off_where_flashinfer_would_leave_it_on(
    rig, keywords, monkeypatch
):
    if rig.version != "0.7.8":
        pytest.skip("needs a build with a module for sm_107")
    rubin = dataclasses.replace(gpus.of_device(rig.device), capability=(10, 7))
    monkeypatch.setattr(gpus, "of_device", lambda device: rubin)
    everywhere = dataclasses.replace(DEFECTS["pdl-on-sm107"], provided=lambda features: True)
    for defect in (DEFECTS["pdl-on-sm107"], everywhere):
        monkeypatch.setitem(DEFECTS, defect.id, defect)
        call = call_for(cases.SMALL, rig.device)
        own = call.arguments["gemm1_weights"].clone()
        call.through_drop_in(gemm1_weights=own, enable_pdl=True)
    assert [each["enable_pdl"] for each in keywords] == [True, False]


def test_per_token_nvfp4_takes_no_tile_of_192(rig, monkeypatch):
    """0.6.18 has the launcher's Python that matters here, so it stands in for 0.6.17."""
    if (rig.version, rig.level) != ("0.6.18", "python"):
        pytest.skip("needs a build with per_token_scale and tiles of 192")
    tactics = []

    class Launcher:
        def trtllm_get_valid_moe_configs(self, *sizes):
            return [[128, 3], [192, 1], [256, 0]]

        def trtllm_fp4_block_scale_moe(self, *arguments):
            tactics.extend(each for each in arguments if type(each) is list and len(each) == 2)
            return [call.values]

    monkeypatch.setattr(rig.native, "module", Launcher())
    name = "per-token-tile-192-nan"
    for defect in (DEFECTS[name], dataclasses.replace(DEFECTS[name], provided=lambda build: True)):
        monkeypatch.setitem(DEFECTS, name, defect)
        call = call_for(
            cases.SMALL.but(format="nvfp4", hidden=512, inner=512, experts=8, tokens=2400)
        )
        call.through_drop_in(per_token_scale=torch.ones(2400))
    assert tactics == [[-1, -1], [128, 3]]


@pytest.mark.parametrize("twists", ["", "fp16 out", "quantized strided", "pre-routed odd-ids"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_short_per_tensor_batch_is_right_when_repeated(computing_rig, twists, tokens):
    case = cases.LLAMA4.but(twists, tokens=tokens, hidden=1024, inner=1024, experts=4)
    layer, got, expected = cases.run(case, computing_rig.device)
    oracle.assert_right(got, expected)
    assert got.is_contiguous()
    uses_it = computing_rig.version != "0.6.8"  # There the block kernel runs the weights.
    assert ("short-intermediates" in ids(layer.plan.workarounds)) == uses_it


@pytest.fixture
def slow_failures(monkeypatch):
    """Only a failure that took time is remembered. Each try at the native code takes a minute."""
    tries = []
    monkeypatch.setattr("fi_compat.failures.monotonic", lambda: 60 * len(tries))
    return tries


def test_a_module_that_cannot_be_built_is_tried_twice(rig, weights, monkeypatch, slow_failures):
    from flashinfer.fused_moe import core

    def offline():
        slow_failures.append(1)
        raise RuntimeError("no route to the artifact server")

    monkeypatch.setattr(core, "get_trtllm_moe_sm100_module", offline)
    monkeypatch.delattr("flashinfer.fused_moe.get_trtllm_moe_sm100_module", raising=False)
    for top_k in (1, 2, 3):
        with pytest.raises(fc.UnsupportedError, match=r"build or fetch.*no route"):
            fc.prepare(weights, fc.SoftmaxRouter(top_k), "trtllm")
    assert len(slow_failures) == 2


def test_a_binary_that_cannot_be_loaded_is_not_tried_for_every_layer(
    rig, weights, monkeypatch, slow_failures
):
    class Failing:
        def __getattr__(self, name):
            slow_failures.append(1)
            raise RuntimeError("Error occurred when running GEMM")

    monkeypatch.setattr(rig.native, "module", Failing())
    before = rig.native.calls
    for _ in range(3):
        with pytest.raises(fc.UnsupportedError, match="when running GEMM"):
            fc.prepare(weights, ROUTER, "trtllm", self_check=True)
    assert rig.native.calls == before + 2


@pytest.mark.parametrize("lack", ["architecture", "compiler"])
def test_flashinfer_runs_where_triton_cannot(rig, monkeypatch, lack):
    if rig.level != "hopper":
        pytest.skip("on a CPU every test runs without Triton")
    from fi_compat.backends.trtllm import triton_staging
    from fi_compat.kernels.common import availability
    from fi_compat.spec import triton_trial

    monkeypatch.delattr(triton_staging, "stage")
    if lack == "architecture":
        without = dataclasses.replace(gpus.of_device(rig.device), triton=False)
        monkeypatch.setattr(gpus, "of_device", lambda device: without)
    else:
        monkeypatch.setattr(triton_trial, "fill", None)
    availability._try_a_launch.cache_clear()
    try:
        with pytest.warns(fc.FiCompatWarning, match="Triton cannot run here"):
            layer, got, expected = cases.run(cases.DEEPSEEK, "cuda", self_check=True)
    finally:
        availability._try_a_launch.cache_clear()
    assert layer.plan.backend == "trtllm"
    oracle.assert_right(got, expected)
