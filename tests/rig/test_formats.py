"""Per-channel, MXFP8 and NVFP4 weights on FlashInfer's own kernels."""

import pytest
import torch

import fi_compat as fc
from fi_compat import binding
from tests import cases, graphs, oracle, problems
from tests.rig.matrix import PINS, Pin
from tests.rig.test_cases import check

pytestmark = pytest.mark.filterwarnings("ignore:.*Remedy:fi_compat.FiCompatWarning")
SMALL = cases.SMALL.but(experts=8, hidden=512)


def pytest_generate_tests(metafunc):
    version, level = (metafunc.config.getoption(name) for name in ("--flashinfer", "--level"))
    pin = PINS.get(version, Pin(version))
    formats = [each for each in cases.ROW_SCALED_FORMATS if pin.has(each)]
    if "case" in metafunc.fixturenames:
        listed = [cases.row_scaled_cases(each, every=level != "python") for each in formats]
        metafunc.parametrize("case", [case for each in listed for case in each], ids=str)
    if "format" in metafunc.fixturenames:
        metafunc.parametrize("format", formats)
    if "absent" in metafunc.fixturenames:
        metafunc.parametrize("absent", sorted({*cases.ROW_SCALED_FORMATS} - {*formats}))


def test_case(rig, case):
    if rig.level == "launcher":  # Nothing is computed, so the oracle's time is better saved.
        case = case.but(
            share=case.share or (0, min(case.experts, 16)), tokens=min(case.tokens, 200)
        )
    check(rig, case)


def test_random_case(rig, format, seed):
    if rig.level != "hopper":
        pytest.skip("only real routing kernels make these differ from the listed cases")
    if seed % 5 == 0:
        case = cases.random_case(seed, formats=(format,))
        twists = case.twists.replace("quantized", "") if format == "nvfp4" else case.twists
        check(rig, cases.Case(**vars(case) | {"twists": twists}))


def test_a_format_that_the_build_lacks_is_refused_by_name(rig, absent):
    name = {"per-channel": "per-channel kernel.*0.7.1", "mxfp8": "MXFP8 kernel.*0.6.4"}[absent]
    with pytest.raises(fc.FiCompatError, match=f"trtllm: this build has no {name}"):
        cases.run(SMALL.but(format=absent), rig.device, backend="trtllm")


def test_the_self_check_passes_and_sees_swapped_scales(computing_rig, format, monkeypatch):
    def prepare():
        monkeypatch.setattr(binding, "_checked", {})
        weights = problems.experts(8, 512, 128, format, computing_rig.device).weights()
        return fc.prepare(weights, fc.SoftmaxRouter(4), "trtllm", self_check=True)

    prepare()
    assert list(binding._checked.values()) == [None]

    real = computing_rig.native.module

    def spoil(value):
        is_first_scale = isinstance(value, torch.Tensor) and value.shape in scale_shapes
        return value.view(torch.uint8).flip(0).view(value.dtype) if is_first_scale else value

    class Spoiled:
        def __getattr__(self, name):
            return lambda *arguments: getattr(real, name)(*map(spoil, arguments))

    scale_shapes = (8, 256), (8, 256, 16), (8, 256, 32)
    monkeypatch.setattr(computing_rig.native, "module", Spoiled())
    with pytest.raises(fc.FiCompatError, match="self-check failed"):
        prepare()


def test_the_ranks_of_a_sharded_layer_sum_to_the_whole(computing_rig, format):
    device, rule = computing_rig.device, SMALL.rule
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


@pytest.mark.parametrize("twists", ["", "pre-routed"])
def test_graphs_compilation_and_launches(rig, format, twists):
    if rig.level != "hopper":
        pytest.skip("needs a GPU")
    case = SMALL.but(twists, format=format, hidden=352 if twists else 512)
    graphs.check_replay(case, backend="trtllm")
    graphs.check_one_compilation(case, "cuda", "aot_eager", backend="trtllm")
    layer, batch = graphs.layer_for(case, "cuda", backend="trtllm")
    inputs, _ = batch(7, 0)
    launched = graphs.launches(lambda: fc.fp8_moe(layer=layer, **inputs))
    theirs = "moe::", "gemm_kernel", "perTokenQuantization"
    ours = [name for name in launched if not any(word in name for word in theirs)]
    assert ours == ["_stage", "_combine"][: 2 if twists else 1]
