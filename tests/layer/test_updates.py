"""`Layer.update`, expert maps and the call's forms of routing, on the reference and on Triton."""

import pytest
import torch

import fi_compat as fc
from tests.support import cases, oracle, placements, problems, stateful

FP8_FORMATS = ("block", "static", "per-tensor", "per-channel")
BACKENDS = [
    pytest.param("reference", "cpu", id="reference"),
    pytest.param("triton", "cuda", id="triton", marks=pytest.mark.gpu),
]
STORED = problems.experts(8, 256, 128)
BIAS = torch.linspace(0, 1, 8)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("api", stateful.APIS)
@pytest.mark.parametrize("format", [*FP8_FORMATS, "mxfp8", "nvfp4", "mxfp4"])
def test_no_row_is_wrong_in_a_server_s_life(backend, device, api, format, monkeypatch):
    if api == "drop-in" and format in ("per-tensor", "mxfp8"):
        pytest.skip("the tests do not spell this format as FlashInfer takes it")
    monkeypatch.setenv("FI_COMPAT_BACKEND", backend)
    for life in range(2) if format == "block" else [len(api) + len(format)]:
        steps = 60 if device == "cuda" else 12
        assert stateful.live(api, life, format, device, steps, backend=backend)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("case", [cases.SMALL.but(experts=16), cases.LLAMA4], ids=str)
def test_mapped_ranks_sum_to_the_whole(backend, device, case):
    placements.check_ranks_sum_to_the_whole(case, device, backend=backend)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("case", [cases.SMALL, cases.LLAMA4.but(tokens=20)], ids=str)
def test_ids_of_any_width(backend, device, case):
    placements.check_widths(case, device, backend=backend)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("case", [cases.SMALL, cases.DEEPSEEK], ids=str)
def test_the_chosen_ids_come_back(backend, device, case):
    placements.check_chosen_ids(case, device, backend=backend)


@pytest.mark.gpu
def test_an_out_that_overlaps_the_input_of_a_later_chunk():
    placements.check_overlaps(cases.SMALL.but(tokens=40_000), "cuda", backend="triton")


def test_an_expanded_out_is_refused():
    layer, x = fc.prepare(STORED.weights(), fc.SoftmaxRouter(2)), problems.activations(3, 256)
    with pytest.raises(fc.InputError, match="out is an expanded tensor"):
        fc.fp8_moe(x, layer, router_logits=x[:, :8], out=x[:1].clone().expand(3, -1))


def test_a_rank_gets_the_global_ids_of_a_batch_of_any_shape_also_compiled():
    weights = STORED.weights(num_experts=16)
    layer = fc.prepare(weights, fc.SoftmaxRouter(3), expert_map=[-1, 7, 2, -1] * 4)
    x = problems.activations(6, 256).view(2, 3, 256)
    logits = torch.randn(2, 3, 16, generator=problems.generator(0))

    def run(ids):
        return fc.fp8_moe(x, layer, router_logits=logits, topk_ids_out=ids)

    torch._dynamo.reset()
    for function in (run, torch.compile(run, fullgraph=True, backend="aot_eager")):
        ids = torch.zeros(2, 3, 3, dtype=torch.int64)
        assert torch.equal(function(ids), fc.fp8_moe(x, layer, router_logits=logits))
        assert torch.equal(ids, logits.topk(3).indices)


def spoiled_scale(gate_up, gate_up_scale, down, down_scale):
    down_scale[5, 1] = torch.nan


def other(count=8, inner=128, format="block", **share):
    return problems.experts(count, 256, inner, format).weights(**{"num_experts": 16} | share)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"weights": other(inner=256)}, "intermediate=256, but the layer has 128"),
        ({"weights": other(count=4)}, "local_experts=4, but the layer has 8"),
        ({"weights": other(format="per-channel")}, "format=Format..per-channel"),
        ({"weights": other(num_experts=None)}, "the whole layer's num_experts="),
        ({"weights": STORED.changed(spoiled_scale).weights(num_experts=16)}, r"\[5, 1, 0\] is nan"),
        ({"weights": STORED.tensors}, "weights is a tuple"),
        ({"router": fc.SigmoidRouter(3, BIAS.repeat(2))}, "top_k=3, but the layer's has 2"),
        ({"router": fc.SigmoidRouter(2, BIAS.repeat(2), scale=2.0)}, "scale=2.0"),
        ({"router": fc.SigmoidRouter(2)}, "bias=None"),
        ({"router": fc.SigmoidRouter(2, BIAS)}, r"bias has shape \[8\]"),
        ({"router": fc.SigmoidRouter(2, torch.full((16,), torch.nan))}, "bias holds NaN"),
        ({"expert_map": [0] * 15 + [8]}, r"expert_map\[15\] is 8; expected a place among these 8"),
        ({"expert_map": torch.full((16,), -2)}, r"expert_map\[0\] is -2"),
        ({"expert_map": range(8)}, r"expert_map has shape \[8\]; expected \[16\]"),
        ({"expert_map": torch.zeros(16)}, "expert_map has dtype torch.float32"),
    ],
)
def test_a_bad_update_changes_nothing(bad, message):
    router, places = fc.SigmoidRouter(2, BIAS.repeat(2)), [*range(8)] * 2
    layer = fc.prepare(STORED.weights(num_experts=16), router, expert_map=places)
    x = problems.activations(9, 256)
    before = fc.fp8_moe(x, layer, router_logits=x[:, :16])
    good = {
        "weights": STORED.picked(torch.arange(8).flip(0)).weights(num_experts=16),
        "router": fc.SigmoidRouter(2, -BIAS.repeat(2)),
        "expert_map": [*range(1, 8), 0] * 2,
    }
    with pytest.raises(fc.InputError, match=message):
        layer.update(**good | bad)
    assert torch.equal(fc.fp8_moe(x, layer, router_logits=x[:, :16]), before)
    for name, value in good.items():
        layer.update(**{name: value})
        before, was = fc.fp8_moe(x, layer, router_logits=x[:, :16]), before
        assert not oracle.is_right(before, was)


def test_moving_needs_a_map_from_the_start():
    layer = fc.prepare(other(), fc.SoftmaxRouter(2))
    with pytest.raises(fc.InputError, match="prepared without one"):
        layer.update(expert_map=[0] * 16)
    with pytest.raises(fc.InputError, match=r"expert_offset=8.*with expert_map="):
        layer.update(other(expert_offset=8))


def test_a_user_s_router_cannot_be_swapped_under_a_graph():
    router = cases.OwnRouter(2)
    layer = fc.prepare(STORED.weights(), router)
    layer.update(STORED.weights(), router)
    with pytest.raises(fc.InputError, match="another OwnRouter"):
        layer.update(router=cases.OwnRouter(2))


def test_an_update_writes_neither_into_the_first_weights_nor_depends_on_inference_mode():
    first = STORED.picked(torch.arange(8))
    with torch.inference_mode():
        layer = fc.prepare(first.weights(), fc.SoftmaxRouter(2))
    layer.update(STORED.picked(torch.arange(8).flip(0)).weights())
    for kept, original in zip(first.tensors, STORED.tensors, strict=True):
        assert torch.equal(kept.view(torch.uint8), original.view(torch.uint8))
