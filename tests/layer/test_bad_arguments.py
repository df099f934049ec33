"""Kinds of bad argument that any entry point may get. Each is refused by name."""

import dataclasses
import fractions
import itertools

import pytest
import torch

import fi_compat as fc
from tests.support import cases, problems
from tests.support.flashinfer_calls import call_for

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta) sta")
WEIGHTS, ROUTER = problems.experts(4, 128, 128).weights(), fc.SoftmaxRouter(2)
X, LOGITS = problems.activations(5, 128), torch.randn(5, 4, generator=problems.generator(0))
IDS = torch.zeros(5, 2, dtype=torch.int32)
ODD_TENSORS = {
    "sparse": lambda t: torch.empty(t.shape, dtype=t.dtype, layout=torch.sparse_coo),
    "nested": lambda t: torch.nested.nested_tensor([t.float()] * 2),
    "meta": lambda t: t.to("meta"),
}


@pytest.fixture
def layer():
    return fc.prepare(WEIGHTS, ROUTER, expert_map=range(4))


def assert_each_tensor_is_refused(kind, function, **arguments):
    function(**arguments)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            with pytest.raises(fc.InputError, match=f"{name}.*{kind}"):
                function(**arguments | {name: ODD_TENSORS[kind](value)})


@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_tensors_that_are_not_plain(layer, kind):
    def refused(function, **arguments):
        assert_each_tensor_is_refused(kind, function, **arguments)

    outputs = {"out": X.clone(), "topk_ids_out": IDS.clone()}
    refused(fc.fp8_moe, x=X, layer=layer, router_logits=LOGITS, **outputs)
    quantized = {"x": X.to(torch.float8_e4m3fn), "x_scale": torch.ones(5, 1)}
    refused(fc.fp8_moe, layer=layer, topk_ids=IDS, topk_weights=IDS.float(), **quantized)
    refused(layer.update, expert_map=torch.arange(4))
    refused(lambda **changes: dataclasses.replace(WEIGHTS, **changes), down=WEIGHTS.down)
    refused(lambda bias: fc.SigmoidRouter(2, bias).select_experts(LOGITS), bias=torch.zeros(4))
    refused(lambda table: fc.HashRouter(table).select_by_token(LOGITS, IDS[:, 0]), table=IDS)


@pytest.mark.parametrize("kind", ODD_TENSORS)
@pytest.mark.parametrize("format", ["block", "static"])
def test_a_drop_in_s_tensors_that_are_not_plain_after_a_sound_call(kind, format):
    call = call_for(cases.SMALL.but(format=format))
    tensors = {name: each for name, each in call.arguments.items() if torch.is_tensor(each)}
    if kind == "meta":  # It says where the layer is.
        del tensors["gemm1_weights"]
    assert_each_tensor_is_refused(kind, call.through_drop_in, **tensors)


def test_an_output_is_refused_if_two_of_its_values_share_memory(layer):
    expected = torch.empty(3, 2, dtype=torch.int32)
    fc.fp8_moe(X[:3], layer, router_logits=LOGITS[:3], topk_ids_out=expected)
    taken = set()
    for strides in itertools.product(range(5), repeat=2):
        ids = torch.zeros(16, dtype=torch.int32).as_strided((3, 2), strides)
        try:
            fc.fp8_moe(X[:3], layer, router_logits=LOGITS[:3], topk_ids_out=ids)
        except fc.InputError:
            assert not ids.any()
        else:
            assert len(torch.arange(16).as_strided((3, 2), strides).unique()) == 6
            assert torch.equal(ids, expected)
            taken.add(strides)
    assert taken >= {(2, 1), (4, 1), (4, 2), (1, 3), (1, 4)}
    with pytest.raises(fc.InputError, match=r"^out .* rows overlap"):
        fc.fp8_moe(X, layer, router_logits=LOGITS, out=X.clone().as_strided((5, 128), (64, 1)))


def test_the_two_outputs_may_share_a_buffer_but_no_value(layer):
    buffer = torch.zeros(5, 130, dtype=torch.bfloat16)
    out, ids = buffer[:, :128], buffer.view(torch.int16)[:, 128:]
    fc.fp8_moe(X, layer, router_logits=LOGITS, out=out, topk_ids_out=ids)
    assert torch.equal(out, fc.fp8_moe(X, layer, router_logits=LOGITS))
    out = X.clone()
    ids = out.view(torch.int16)[0, :10].view(5, 2)
    with pytest.raises(fc.InputError, match="topk_ids_out overlaps out"):
        fc.fp8_moe(X, layer, router_logits=LOGITS, out=out, topk_ids_out=ids)


def test_outputs_that_were_made_in_inference_mode_are_filled(layer):
    with torch.inference_mode():
        out, ids = X.clone(), IDS.clone()
    fc.fp8_moe(X, layer, router_logits=LOGITS, out=out, topk_ids_out=ids)
    assert torch.equal(out, fc.fp8_moe(X, layer, router_logits=LOGITS))
    assert torch.equal(ids, ROUTER.select_experts(LOGITS)[1])


@pytest.mark.parametrize("value", [1e39, -1e39, 10**5000, torch.ones(2)], ids=range(4))
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((fc.SwiGLU, name) for name in ("alpha", "beta", "limit")),
        (lambda scale: fc.SigmoidRouter(2, scale=scale), "scale"),
        (lambda scale: fc.SqrtSoftplusRouter(2, scale=scale), "scale"),
        (lambda scale: fc.HashRouter(IDS, scale), "scale"),
    ],
)
def test_numbers_that_fp32_cannot_hold(kind, name, value):
    with pytest.raises(fc.InputError, match=f"(?s){name} is .*fp32"):
        kind(**{name: value})


def test_an_activation_s_numbers_are_judged_as_the_kernels_get_them():
    with pytest.raises(fc.InputError, match="limit is 1e-60"):
        fc.SwiGLU(limit=1e-60)
    exact, plain = (
        fc.Experts(dataclasses.replace(WEIGHTS, activation=fc.SwiGLU(alpha)), ROUTER)
        for alpha in (fractions.Fraction(3, 2), 1.5)
    )
    assert torch.equal(exact(X, router_logits=LOGITS), plain(X, router_logits=LOGITS))


@pytest.mark.parametrize("value", [2**31, 2**70])
def test_integers_that_int32_cannot_hold(layer, value):
    for call in (
        lambda: layer.update(expert_map=[value] * 4),
        lambda: fc.prepare(WEIGHTS, ROUTER, tune_max_num_tokens=value),
        lambda: dataclasses.replace(WEIGHTS, num_experts=value),
        lambda: fc.Router(value),
        lambda: call_for(cases.SMALL).through_drop_in(tune_max_num_tokens=value),
    ):
        with pytest.raises(fc.InputError, match=f"is {value}; expected at most"):
            call()


@pytest.mark.parametrize("make", [fc.prepare, fc.Experts])
@pytest.mark.parametrize("name", ["backend", "routing", "self_check"])
@pytest.mark.parametrize("value", ["off", ["auto"], torch.ones(2)], ids=repr)
def test_options_of_another_kind(make, name, value):
    with pytest.raises(fc.InputError, match=name):
        make(WEIGHTS, ROUTER, **{name: value})


def test_the_base_of_the_weights_is_no_format():
    with pytest.raises(fc.InputError, match="such as BlockFp8Weights"):
        fc.Weights(**vars(WEIGHTS))


@pytest.mark.parametrize("token", [-1, 3, 2])
def test_a_token_that_the_hash_table_does_not_serve(token):
    router = fc.HashRouter(torch.tensor([[0, 1], [2, 3], [1, 4]]))
    tokens = torch.tensor([0, 1, token, 1, 0])
    with pytest.raises(fc.InputError, match=f"token_ids holds {token};"):
        router.select_by_token(LOGITS, tokens)
    # Compiled, it cannot read the ids, as on a GPU.
    compiled = torch.compile(router.select_by_token, fullgraph=True, backend="eager")
    weights, _ = compiled(LOGITS, tokens)
    assert weights.isnan().all(-1).tolist() == [False, False, True, False, False]
