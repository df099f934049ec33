"""Per-channel and microscaled weights on FlashInfer's own kernels."""

import contextlib
import dataclasses

import pytest
import torch

import fi_compat as fc
from fi_compat.fused_moe import ActivationType
from fi_compat.layer.preparation import bind_weights
from fi_compat.versions import NEWEST
from fi_compat.versions.trtllm import binaries
from tests.rig.direct import call_directly
from tests.rig.matrix import Pin
from tests.rig.test_cases import check
from tests.support import cases, graphs, oracle, problems
from tests.support.flashinfer_calls import call_for, swizzled

pytestmark = pytest.mark.filterwarnings("ignore:.*Remedy:fi_compat.FiCompatWarning")
SMALL = cases.SMALL.but(experts=8, hidden=512)


def random_case(seed, format):
    case = cases.random_case(seed, formats=(format,))
    if cases.takes_quantized(case):
        return case
    return dataclasses.replace(case, twists=case.twists.replace("quantized", ""))


def pytest_generate_tests(metafunc):
    version, level = (metafunc.config.getoption(name) for name in ("--flashinfer", "--level"))
    pin = Pin(version)
    formats = [each for each in cases.ROW_SCALED_FORMATS if pin.has(each)]
    if "case" in metafunc.fixturenames:
        listed = [cases.row_scaled_cases(each, every=level == "hopper") for each in formats]
        metafunc.parametrize("case", [case for each in listed for case in each], ids=str)
    if "format" in metafunc.fixturenames:
        metafunc.parametrize("format", formats)
    if "drawn" in metafunc.fixturenames:
        seeds = range(0, metafunc.config.getoption("--random-cases"), 5)
        listed = [random_case(seed, each) for each in formats for seed in seeds]
        metafunc.parametrize("drawn", listed, ids=str)
    if "absent" in metafunc.fixturenames:
        metafunc.parametrize("absent", sorted({*cases.ROW_SCALED_FORMATS} - {*formats}))


def test_case(rig, case):
    check(rig, case)


def test_each_tile_size_and_the_widest_routing_find_a_kernel(rig, format):
    if rig.level != "launcher":
        pytest.skip("the model has no kernel table, and the hopper level has these among its cases")
    weights = problems.experts(8, 256, 128, format).weights(num_experts=512)
    layer = fc.prepare(weights, fc.SoftmaxRouter(10), "trtllm")
    for tokens in (1, 12, 24, 48, 96, 200, 600, 1200, 2400):
        x, logits = (torch.zeros(tokens, width, dtype=torch.bfloat16) for width in (256, 512))
        before = rig.native.calls
        assert fc.fp8_moe(x, layer, router_logits=logits).shape == x.shape
        assert rig.native.calls > before


def test_random_case(rig, drawn):
    if rig.level != "hopper":
        pytest.skip("only real routing kernels make these differ from the listed cases")
    check(rig, drawn)


def test_a_format_that_the_build_lacks_is_refused_by_name(rig, absent):
    name = {"per-channel": "per-channel kernel.*0.7.1", "mxfp8": "MXFP8 kernel.*0.6.4"}[absent]
    with pytest.raises(fc.FiCompatError, match=f"trtllm: this build has no {name}"):
        cases.run(SMALL.but(format=absent), rig.device, backend="trtllm")


def test_the_self_check_passes_and_sees_swapped_scales(sampled_rig, format, monkeypatch):
    def prepare():
        weights = problems.experts(8, 512, 128, format, sampled_rig.device).weights()
        return fc.prepare(weights, fc.SoftmaxRouter(4), "trtllm", self_check=True)

    assert not prepare()._bound.awaits_check

    real = sampled_rig.native.module

    def spoil(value):
        is_first_scale = isinstance(value, torch.Tensor) and value.shape in scale_shapes
        return value.view(torch.uint8).flip(0).view(value.dtype) if is_first_scale else value

    class Spoiled:
        def __getattr__(self, name):
            return lambda *arguments: getattr(real, name)(*map(spoil, arguments))

    scale_shapes = (8, 256), (8, 256, 16), (8, 256, 32)
    monkeypatch.setattr(sampled_rig.native, "module", Spoiled())
    with pytest.raises(fc.FiCompatError, match="self-check failed"):
        prepare()


def test_the_ranks_of_a_sharded_layer_sum_to_the_whole(sampled_rig, format):
    device, rule = sampled_rig.device, SMALL.rule
    stored = problems.experts(8, 512, 192, format, device)
    x, logits = problems.activations(7, 512, device), problems.logits_for(rule, 7, 8, None, device)
    total = 0
    for rank in range(4):
        shard = stored.weights().shard(rank % 2, 2, rank // 2, 2)
        layer = fc.prepare(shard, fc.SoftmaxRouter(4), "trtllm")
        total += fc.fp8_moe(x, layer, router_logits=logits).float()
    weights, ids, _ = oracle.route(rule, logits)
    expected = oracle.experts(x, *stored.dense, ids, weights, rounding=stored.rounding)
    oracle.assert_right(total, expected)


@pytest.mark.parametrize("twists", ["", "bf16-logits", "pre-routed"])
def test_graphs_compilation_and_launches(rig, format, twists):
    if rig.level != "hopper":
        pytest.skip("needs a GPU")
    is_padded = twists == "pre-routed"
    case = SMALL.but(twists, format=format, hidden=352 if is_padded else 512)
    graphs.check_replay(case, backend="trtllm")
    graphs.check_one_compilation(case, "cuda", "aot_eager", backend="trtllm")
    layer, batch = graphs.layer_for(case, "cuda", backend="trtllm")
    inputs, _ = batch(7, 0)
    launched = graphs.launches(lambda: fc.fp8_moe(layer=layer, **inputs))
    theirs = "moe::", "gemm_kernel", "perTokenQuantization"
    ours = [name for name in launched if not any(word in name for word in theirs)]
    assert ours == ["stage_rows", "combine_rows"][: 2 if is_padded else 1]


def test_we_pack_as_this_build_s_own_helpers_do(rig, format):
    from flashinfer.fused_moe import core

    stored = problems.experts(8, 512, 128, format, rig.device)
    first, second, *_ = bind_weights(stored.weights(), fc.SoftmaxRouter(4), "trtllm").tensors
    packed = first.values, first.scale, second.values, second.scale
    for at, (theirs, ours) in enumerate(zip(stored.tensors[:4], packed, strict=True)):
        theirs, ours = (each[3].cpu().view(len(each[3]), -1) for each in (theirs, ours))
        theirs, ours = theirs.view(torch.uint8), ours.view(torch.uint8)
        if at < 2:
            theirs = theirs.roll(128, 0)  # FlashInfer starts from the up rows.
            theirs = theirs[core._maybe_get_cached_w3_w1_permute_indices({}, theirs, 128)]
        else:
            theirs = theirs[core.get_w2_permute_indices_with_cache({}, theirs, 128)]
        if at % 2 and format != "per-channel":
            theirs = swizzled(theirs[None])[0].view(torch.uint8)
        assert torch.equal(ours, theirs)


def test_our_test_swizzle_is_the_newest_build_s(rig):
    if rig.version != str(NEWEST):
        pytest.skip("older builds swizzle only in a CUDA module")
    from flashinfer.trace.templates.gemm import _unswizzle_sf_128x4

    scales = torch.randint(256, (256, 12), dtype=torch.uint8, generator=problems.generator(0))
    stored = swizzled(scales[None]).view(torch.uint8).flatten()
    assert torch.equal(_unswizzle_sf_128x4(stored, 256, 12), scales)


@pytest.mark.parametrize("hidden", [384, 768])
def test_a_hidden_size_that_the_fp4_kernel_cannot_take(rig, hidden, monkeypatch):
    monkeypatch.setenv("FI_COMPAT_BACKEND", "trtllm")  # On a GPU, Triton would take over.
    case = SMALL.but("bf16-logits", format="nvfp4", hidden=hidden)
    check(rig, case)
    call = call_for(case, rig.device)
    needs_512 = binaries.have_only_fp4_tiles_of_512(fc.probe())
    if hidden % 256 == 0 and not needs_512:
        (result,) = call.through_drop_in()
        assert not rig.computes or oracle.is_right(result, call.expected)
        return
    with pytest.raises(fc.FiCompatError, match=f"not {hidden}; fi_compat.prepare pads it"):
        call.through_drop_in()
    # From 0.6.5 to 0.7.6 a kernel may be found for it, and is reported to give wrong values.
    if needs_512 or rig.version == str(NEWEST):
        with pytest.raises((RuntimeError, ValueError), match=r"(?i)config|kernel"):
            call_directly(call, rig.version)


@pytest.mark.parametrize(
    ("keywords", "older", "newer"),
    [
        ({}, 0, 3),
        ({"activation_type": 3}, 0, 3),
        ({"gated_act_type": 0}, 0, 3),
        ({"activation_type": ActivationType.Geglu}, 1, 4),
        ({"gated_act_type": 1}, 1, 4),
    ],
    ids=str,
)
def test_the_fp4_activation_arrives_under_this_build_s_number(
    rig, keywords, older, newer, monkeypatch
):
    if rig.level != "python":
        pytest.skip("only the model names the native module's arguments")
    seen = []
    monkeypatch.setattr(rig.native.module, "_run_fp4", lambda call: seen.append(vars(call)) or [])
    with contextlib.suppress(IndexError):  # Some builds look at the result, which is empty here.
        call_for(SMALL.but(format="nvfp4")).through_drop_in(**keywords)
    (arguments,) = seen
    if "gated_act_type" in arguments:
        assert arguments["gated_act_type"] == older
    else:
        assert arguments["act_type"] == newer


def test_formats_are_right_while_tuning_and_after(rig, format):
    from flashinfer.autotuner import AutoTuner, autotune

    if rig.level == "python":
        pytest.skip("the model has no tactics")
    try:
        with autotune(True):
            for twists in ("", "bf16-logits", "pre-routed"):
                check(rig, SMALL.but(twists, format=format))
        for tokens in (8, 23, 200):
            check(rig, SMALL.but(format=format, tokens=tokens))
    finally:
        AutoTuner.get().clear_cache()


def test_float_weights_run_as_nvfp4_once_they_are_calibrated(sampled_rig):
    device, random = sampled_rig.device, problems.generator(0)
    gate_up, down = (
        (0.05 * torch.randn(8, *shape, generator=random)).to(device)
        for shape in ((256, 512), (512, 128))
    )
    router, sample = fc.SoftmaxRouter(4), problems.activations(64, 512, device, seed=1)
    with pytest.raises(fc.FiCompatError, match="needs calibrated activation scales"):
        fc.prepare(fc.Nvfp4Weights.quantize(gate_up, down), router, "trtllm")

    weights = fc.Nvfp4Weights.quantize(gate_up, down, sample=sample)
    x = problems.activations(7, 512, device)
    logits = problems.logits_for(SMALL.rule, 7, 8, None, device)
    got, unrounded = (
        fc.fp8_moe(x, fc.prepare(weights, router, backend, self_check=True), router_logits=logits)
        for backend in ("trtllm", "reference")
    )
    # The input is rounded for both gate and up, and their product again: about 0.1 x sqrt(3).
    assert oracle.relative_errors(got, unrounded)[0] < 0.2


@pytest.mark.parametrize(("option", "shape"), [("gemm1_alpha", (8,)), ("per_token_scale", (7,))])
def test_an_fp4_option_reaches_the_launcher_or_is_refused_by_name(rig, option, shape, monkeypatch):
    if rig.level != "launcher":
        pytest.skip("this is about the launcher's own checks")
    call, value, real = call_for(SMALL.but(format="nvfp4")), torch.ones(shape), rig.native.module
    if option not in fc.probe().parameters[call.name]:
        with pytest.raises(fc.FiCompatError, match=f"has no {option}"):
            call.through_drop_in(**{option: value})
        return
    received = []

    class Recording:
        def trtllm_fp4_block_scale_moe(self, *arguments):
            received.extend(arguments)
            return real.trtllm_fp4_block_scale_moe(*arguments)

    monkeypatch.setattr(rig.native, "module", Recording())
    (result,) = call.through_drop_in(**{option: value})
    assert result.shape == (7, 512)
    assert value.data_ptr() in [each.data_ptr() for each in received if torch.is_tensor(each)]
