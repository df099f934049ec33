"""`cutlass_fused_moe` on our own backends: the reference on a CPU, and our kernels on a GPU."""

import gc

import pytest
import torch
from packaging.version import Version

import fi_compat as fc
from fi_compat import features, fused_moe
from fi_compat.backends.triton.support import TritonBackend
from fi_compat.fused_moe import cache, duplicates
from fi_compat.spec import gpus
from tests.support import oracle
from tests.support.cutlass_calls import call_for, humming_arguments
from tests.support.oracle import Activation, assert_right

FORMATS = "block", "per-tensor"
each_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        monkeypatch.setenv("FI_COMPAT_BACKEND", "triton")
    return request.param


def _backends(call):
    return [
        each.choice.backend for each in cache.executors_of(call.arguments["fc1_expert_weights"])
    ]


@each_format
def test_each_rank_runs_its_share(device, format):
    for tokens in (1, 7, 300):
        call = call_for(format, tokens, device, top_k=10, ep=(4, 2))
        call.check()
        assert _backends(call) == ["reference" if device == "cpu" else "triton"]


@each_format
@pytest.mark.parametrize(
    "activation",
    [
        Activation(limit=1.0),
        Activation(alpha=1.702, beta=1.0, limit=1.5, biased=True),
        Activation("SwiGLUStep", limit=0.8),
        Activation("GeGLU"),
        Activation("ReLU2", biased=True),
    ],
    ids=str,
)
def test_activations_and_terms_apply_after_the_scales(device, format, activation):
    for tokens in (7, 200):
        call = call_for(format, tokens, device, activation)
        call.check()
    if activation.biased:
        call.check(tp_size=2, tp_rank=1)
        assert not oracle.is_right(call.expected(tp_rank=1), call.expected())


def test_a_term_that_the_activation_lacks_is_ignored_with_a_warning():
    call = call_for(activation=Activation("GeGLU"))
    with pytest.warns(fc.FiCompatWarning, match="swiglu_limit has no effect on Geglu"):
        call.check(swiglu_limit=torch.full((8,), 0.1))


@each_format
def test_what_flashinfer_s_kernels_get_wrong(device, format):
    call = call_for(format, 300, device, top_k=10, experts=16)
    x, ids, weights = [*call.arguments.values()][:3]
    ids[::2, 1], ids[1::3, 2], ids[5] = ids[::2, 0], -1, 16
    scales = call.arguments["quant_scales"]
    scales[0][3] = 1e-22
    call.check(
        input=x.T.contiguous().T,
        token_selected_experts=ids.long(),
        token_final_scales=weights.T.contiguous().T,
        quant_scales=[each.mT.contiguous().mT if each.ndim > 1 else each for each in scales],
    )
    call.check(token_final_scales=None)
    assert call_for(format, 0, device).through().shape == (0, 256)


def test_per_tensor_takes_one_factor_for_all_experts_and_an_fp16_output(device):
    call = call_for("per-tensor", 40, device)
    first, factors, second, input_scale = call.arguments["quant_scales"]
    scales = [first, factors[0], second, input_scale]
    assert call.through(quant_scales=scales, output_dtype=torch.float16).dtype == torch.float16
    call.check(quant_scales=scales, output_dtype=torch.float16)


@each_format
def test_updates_in_place_are_followed_and_no_tensor_is_kept(device, format, monkeypatch):
    monkeypatch.setattr(cache, "by_address", {})
    call = call_for(format, 7, device, Activation(limit=1.0))
    before = call.through()
    weights = call.arguments["fc2_expert_weights"].view(torch.uint8)
    weights.copy_(weights.roll(1, 0))
    for scale in call.arguments["quant_scales"]:
        scale.mul_(1.5)
    call.check()
    assert not oracle.is_right(before, call.expected())
    assert [len(layers) for layers in cache.by_address.values()] == [1]
    del call
    gc.collect()
    assert not cache.by_address


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("tokens", [1, 40, 600])
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_graph_follows_new_input_and_scales(format, tokens, is_warm, compiling_ahead):
    call, fresh = (call_for(format, tokens, "cuda", Activation(limit=2.0), seed=n) for n in (0, 1))
    (call if is_warm else fresh).through()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = call.through()
    for name in ("input", "token_selected_experts", "token_final_scales"):
        call.arguments[name].copy_(fresh.arguments[name])
    call.arguments["quant_scales"][0].mul_(1.5)
    graph.replay()
    assert_right(output, call.expected())


@each_format
def test_torch_compile_sees_one_operator(device, format):
    from torch._dynamo.testing import CompileCounterWithBackend  # It takes seconds to import.

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def model(arguments, output):
        first, *others = fused_moe.cutlass_fused_moe(**arguments, output=output)
        return first * 2, len(others)

    for tokens in (7, 40):
        call = call_for(format, tokens, device, Activation("ReLU2"))
        output = torch.empty(tokens, 256, dtype=torch.bfloat16, device=device)
        doubled, others = model(call.arguments, output)
        assert_right(output, call.expected())
        assert (torch.equal(doubled, output * 2), others) == (True, 3)
    assert counter.frame_count == 1


@pytest.mark.parametrize("older", [(4096, False), (False, 4096, False, 3), (False, False, 4096)])
def test_positions_are_read_in_any_release_s_order(older):
    call = call_for(ep=(2, 1))
    leading = [*call.arguments.values()][:7]
    middle = *[None] * 6, 1, 0, 2, 1, 1, 0, None, False, True, False, False, False
    assert_right(fused_moe.cutlass_fused_moe(*leading, *middle, *older)[0], call.expected())


def _scales(*changes):
    return lambda given: {
        "quant_scales": [f(s) for f, s in zip(changes, given["quant_scales"], strict=False)]
    }


def _changed(name, change):
    return lambda given: {name: change(given.get(name))}


def _same(tensor):
    return tensor


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("block", _scales(torch.Tensor.bfloat16, _same), r"quant_scales\[0\] has dtype torch.bfl"),
        ("block", _scales(_same, lambda s: s.mT.contiguous()), r"\[1\] has shape \[8, 1, 2\]; exp"),
        ("block", _scales(_same), "quant_scales holds 1; block FP8 expects 2"),
        ("per-tensor", _scales(_same, _same, _same, lambda s: None), r"\[3\] must be a torch.T"),
        ("per-tensor", _scales(lambda s: s[:4], _same, _same, _same), r"\[0\] has shape \[4\]"),
        ("per-tensor", _changed("input", torch.Tensor.bfloat16), "Quantise the input"),
        ("block", _changed("input", lambda x: x.to(oracle.FP8)), "quantises inside the call"),
        ("block", _changed("input", lambda x: x[:, :128]), r"input has shape \[7, 128\]"),
        ("block", _changed("input", lambda x: x[:3]), r"token_selected_experts has shape \[7, 4\]"),
        ("block", _changed("input", lambda x: None), "input must be a torch.Tensor, not NoneType"),
        ("block", _changed("fc1_expert_weights", lambda w: None), "fc1_expert_weights must be a"),
        ("block", _changed("fc1_expert_weights", lambda w: w.mT), "must be contiguous"),
        (
            "block",
            _changed("token_selected_experts", torch.Tensor.float),
            "has dtype torch.float32",
        ),
        ("block", _changed("output_dtype", lambda t: torch.float16), "writes the input's"),
        ("block", _changed("output", lambda o: torch.empty(7, 256)), "output has dtype"),
        ("block", _changed("ep_rank", lambda rank: 1), "ep_rank is 1; expected less than ep_size"),
        ("block", _changed("swiglu_limit", lambda t: torch.ones(1)), "swiglu_limit has shape"),
        ("block", _changed("swiglu_limit", lambda t: 7.0), "swiglu_limit must be a torch.Tensor"),
        ("block", _changed("activation_type", lambda a: "silu"), "activation_type is 'silu'"),
        ("block", _changed("activation_type", lambda a: 6), "activation_type Relu2"),
    ],
)
def test_bad_input_is_named_even_after_a_sound_call(format, change, message):
    call = call_for(format)
    call.through()
    with pytest.raises(fc.InputError, match=message):
        call.through(**change(call.arguments))


def test_what_needs_flashinfer_says_why():
    assert fc.probe().status == "missing"
    with pytest.raises(fc.UnsupportedError, match=r"no unquantised weights.*FlashInfer is missing"):
        call_for("bf16").through()
    with pytest.raises(fc.UnsupportedError, match="profile_ids needs FlashInfer's own kernel"):
        call_for().through(profile_ids=[0, 1])


def test_residual_scales_by_expert_are_refused_on_a_build_that_reads_them_by_row(monkeypatch):
    """No build of the matrix has this defect, so its record stands in for the installed one."""
    build = features.recorded(Version("0.6.16"))
    monkeypatch.setattr(features, "probe", lambda: build)
    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named("h100"))
    with pytest.raises(fc.UnsupportedError, match=r"cutlass-residuals-by-row.*0\.6\.18"):
        call_for("bf16", tokens=2).through(**humming_arguments(residuals=8))


def test_a_named_backend_is_used_or_refused(monkeypatch):
    monkeypatch.setenv("FI_COMPAT_BACKEND", "triton")
    with pytest.raises(fc.UnsupportedError, match=r"(?s)BACKEND=triton cannot run.*this is a CPU"):
        call_for().through()


def test_a_kernel_that_fails_the_self_check_is_not_used(monkeypatch):
    from fi_compat.backends.reference.runner import ReferenceRunner

    class Negating(ReferenceRunner):
        def __call__(self, *arguments):
            return super().__call__(*arguments).neg_()

    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named("h100"))
    monkeypatch.setattr(TritonBackend, "runner", lambda self, plan, spec, device: Negating(spec))
    for format in FORMATS:
        with (
            pytest.warns(fc.FiCompatWarning, match=r"(?s)goes to FlashInfer's.*self-check failed"),
            pytest.raises(fc.UnsupportedError, match="FlashInfer is missing"),
        ):
            call_for(format).through()


@pytest.mark.parametrize("top_k", [2, 10, 22])
def test_merging_keeps_each_expert_s_weight(device, top_k):
    ids = torch.randint(-1, 12, (301, top_k), dtype=torch.int32, device=device)
    weights = torch.rand(ids.shape, device=device)
    once, summed = duplicates.merged_quickly(ids, weights)
    for expert in range(12):
        assert (once == expert).sum(1).max() == 1
        torch.testing.assert_close(
            (summed * (once == expert)).sum(1), (weights * (ids == expert)).sum(1)
        )
