"""The drop-in functions on a real build: the engines' calls, and FlashInfer's own test shapes."""

import dataclasses
import inspect

import pytest
import torch

import fi_compat as fc
from fi_compat import features, fused_moe
from fi_compat.features import Table
from fi_compat.fused_moe import cache
from fi_compat.fused_moe.positional import Reader
from fi_compat.versions import NEWEST, library
from tests.fused_moe.engine_calls import ENGINE_CALLS, FP4_CALLS, check_engine_call
from tests.rig.known_gaps import is_among
from tests.rig.matrix import PINS
from tests.rig.upstream_cases import OPTIONS, upstream_cases
from tests.support import cases, problems
from tests.support.flashinfer_calls import call_for, finalized, laid_out, shuffled
from tests.support.oracle import assert_right

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
FUNCTIONS = [name for name in fused_moe.__all__ if name.startswith("trtllm")]


@pytest.mark.parametrize("name", ENGINE_CALLS | FP4_CALLS)
def test_engine_call(rig, name):
    check_engine_call(name, rig.device, lambda call: call.through_drop_in(), rig.computes)


@pytest.mark.parametrize("twists", ["", "pre-routed"])
def test_per_channel(rig, twists):
    for tokens in (1, 7, 200):
        case = cases.SMALL.but(twists, format="per-channel", tokens=tokens, share=(8, 16))
        call = call_for(case, rig.device)
        got = call.through_drop_in()
        if rig.computes:
            assert_right(got, call.expected)


def test_this_build_s_order_of_arguments_is_known(rig):
    for name, parameters in fc.probe().parameters.items():
        if name in FUNCTIONS:
            signature = inspect.signature(library.function(name)).parameters
            order = tuple(p for p in parameters if signature[p].kind != signature[p].KEYWORD_ONLY)
            known = Reader(getattr(fused_moe, name)).orders.values()
            assert order in [each[: len(order)] for each in known]


def test_relu2_with_a_routing_that_needs_our_router(rig):
    """As in Nemotron. Up to 0.6.16 that takes synthetic logits, which leave the activation be."""
    call = call_for(cases.DEEPSEEK.but(format="static"), rig.device)
    if not is_among(rig.version, ">=0.6.3,!=0.6.8"):
        pytest.skip("this build's per-tensor function cannot do it")
    given, (gate_up, down) = call.arguments, call.stored.dense
    rows = call.stored.tensors[0].view(torch.uint8).chunk(2, 1)[0].contiguous()
    got = call.through_drop_in(
        activation_type=6,
        gemm1_weights=shuffled(rows, 32).view(given["gemm1_weights"].dtype),
        output1_scales_scalar=1 / call.stored.static["down_input_scale"],
    )
    assert got.shape == call.values.shape
    if rig.computes:
        expected = torch.zeros_like(call.values)
        for token, (x, ids) in enumerate(zip(call.values, call.ids, strict=True)):
            for expert, weight in zip(ids, call.weights[token], strict=True):
                hidden = (gate_up[expert].chunk(2)[0] @ x).relu().square()
                expected[token] += weight * down[expert] @ hidden
        assert_right(got, expected)


def pytest_generate_tests(metafunc):
    if "upstream" in metafunc.fixturenames:
        version, level = (metafunc.config.getoption(name) for name in ("--flashinfer", "--level"))
        wanted = version in (next(iter(PINS)), str(NEWEST))
        listed = list(upstream_cases(full_size=level == "hopper")) if wanted else []
        metafunc.parametrize(
            "upstream", listed, ids=lambda each: f"{each[0]}-I{each[0].inner}-{each[1]}"
        )


def test_upstream_parametrisation(rig, upstream):
    case, layout = upstream
    x = problems.activations(case.tokens, case.hidden, rig.device) * ("zeros" not in case.twists)
    call = call_for(case, rig.device, layout, x=x)
    got = call.through_drop_in()
    if rig.computes:
        assert_right(got, call.expected)


@pytest.mark.parametrize("twists", ["", "bf16-logits"], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_reaches_flashinfer_or_is_refused_by_name(rig, option, twists, monkeypatch):
    case, make, builds = OPTIONS[option]
    call = call_for(case.but(twists), rig.device)
    value = make(call)
    received = {}

    def record(*leading, **arguments):
        received.update(arguments)
        return torch.zeros_like(call.values, dtype=torch.bfloat16)

    monkeypatch.setattr("fi_compat.versions.library.function", lambda name: record)
    monkeypatch.setenv("FI_COMPAT_BACKEND", "trtllm")  # On a GPU, Triton would take some over.
    if is_among(rig.version, builds):
        call.through_drop_in(**{option: value})
        assert received[option] is value or received[option].name == value.name
    else:
        with pytest.raises(fc.FiCompatError, match=f"{option}|per-tensor-arity"):
            call.through_drop_in(**{option: value})


@pytest.mark.parametrize("finalize", [True, False])
def test_fused_shared_experts_are_chosen_by_every_token(computing_rig, finalize):
    case = cases.DEEPSEEK.but(experts=32)
    stored = problems.experts(34, case.hidden, case.inner, "block", computing_rig.device)
    call = call_for(case, computing_rig.device, stored=stored)
    got = call.through_drop_in(num_fused_shared_experts=2, do_finalize=finalize)
    shared = call.ids.new_tensor([32, 33]).expand(case.tokens, -1)
    call.ids = torch.cat([call.ids, shared], 1)
    call.weights = torch.cat([call.weights, torch.ones_like(shared)], 1)
    assert_right(got if finalize else finalized(*got), call.expected)
    with pytest.raises(fc.InputError, match="holds 34 experts; with num_fused_shared_experts"):
        call.through_drop_in(num_fused_shared_experts=1)


def test_a_build_that_moves_its_first_arguments_is_called_by_keyword(computing_rig, monkeypatch):
    call, build = call_for(cases.SMALL.but("bf16-logits"), computing_rig.device), fc.probe()
    real = library.function(call.name)
    moved = Table({**build.parameters, call.name: build.parameters[call.name][::-1]})
    monkeypatch.setattr(features, "probe", lambda: dataclasses.replace(build, parameters=moved))
    monkeypatch.setattr(library, "function", lambda name: lambda **arguments: real(**arguments))
    monkeypatch.setattr(cache, "by_address", {})
    monkeypatch.setenv("FI_COMPAT_BACKEND", "trtllm")
    assert_right(call.through_drop_in(), call.expected)


def test_dead_blocks_are_looked_for_where_the_source_does_not_rule_the_defect_out(rig, monkeypatch):
    build = fc.probe()
    silent = Table({name: each for name, each in build.markers.items() if name != "zero-block-nan"})
    monkeypatch.setattr(features, "probe", lambda: dataclasses.replace(build, markers=silent))
    monkeypatch.setenv("FI_COMPAT_BACKEND", "trtllm")
    call = call_for(cases.SMALL, rig.device)
    call.arguments["gemm1_weights"].view(torch.uint8)[3] = 0
    with pytest.warns(fc.FiCompatWarning, match="zero-block-nan: these weights have all-zero"):
        call.through_drop_in()


@pytest.mark.parametrize("name", ["vllm-block-deepseek", "sglang-block-unfinalized", "fp4-replay"])
def test_compiled(sampled_rig, name):
    check_engine_call(name, sampled_rig.device, lambda call: call.compiled())


def test_a_clamp_is_applied_by_flashinfer(rig):
    if rig.level != "hopper" or rig.version != str(NEWEST):
        pytest.skip("needs the newest build's activation kernel")
    call = call_for(cases.SMALL, rig.device)
    results = [
        call.through_drop_in(gemm1_clamp_limit=torch.full((32,), limit, device=rig.device))
        for limit in (1e4, 0.1)
    ]
    assert_right(results[0], call.expected)
    assert results[1].float().norm() < 0.1 * call.expected.norm()


def test_signatures_and_enums_are_the_newest_release_s(rig):
    if rig.version != str(NEWEST):
        pytest.skip("only the newest release sets them")
    import flashinfer.fused_moe

    def outline(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            (p.name, p.kind, "its own sentinel" if p.name == "nvfp4_4over6" else p.default)
            for p in parameters
            if p.name not in ("tile_tokens_dim", "gated_act_type")
        ]

    for name in FUNCTIONS:
        assert outline(getattr(fused_moe, name)) == outline(getattr(flashinfer.fused_moe, name))
    for name, members in fc.probe().enums.items():
        assert {member.name: member.value for member in getattr(fused_moe, name)} == dict(members)


def test_this_build_s_own_enum_members_are_accepted(rig):
    from flashinfer.fused_moe import RoutingMethodType, WeightLayout

    call = call_for(cases.SMALL.but("bf16-logits"), rig.device, "shuffled blocked")
    got = call.through_drop_in(
        routing_method_type=RoutingMethodType.Renormalize, weight_layout=WeightLayout.BlockMajorK
    )
    if rig.computes:
        assert_right(got, call.expected)


def test_our_test_layouts_are_this_build_s(rig):
    from flashinfer.fused_moe import convert_to_block_layout, reorder_rows_for_gated_act_gemm
    from flashinfer.utils import get_shuffle_matrix_a_row_indices as shuffle_rows

    matrix = torch.randint(256, (64, 256), dtype=torch.uint8, generator=problems.generator(0))
    theirs = convert_to_block_layout(matrix[shuffle_rows(matrix, 64)], 128)
    assert torch.equal(laid_out(matrix[None], "shuffled blocked")[0].view(torch.uint8), theirs)
    interleaved = reorder_rows_for_gated_act_gemm(matrix)
    assert torch.equal(torch.stack(matrix.chunk(2), 1).flatten(0, 1), interleaved)
    assert torch.equal(shuffled(matrix[None], 32)[0], matrix[shuffle_rows(matrix, 128)])


def test_the_list_that_0_8_0_will_return_is_accepted(computing_rig, monkeypatch):
    import flashinfer.fused_moe

    real, small = flashinfer.fused_moe.trtllm_fp8_block_scale_moe, cases.SMALL.but("bf16-logits")
    listed = lambda *leading, **arguments: [real(*leading, **arguments)]  # noqa: E731
    monkeypatch.setattr(flashinfer.fused_moe, "trtllm_fp8_block_scale_moe", listed)
    for case in (small, small.but("out"), small.but("fp16")):
        assert_right(*cases.run(case, computing_rig.device)[1:])
    call = call_for(small, computing_rig.device)
    assert_right(call.through_drop_in(), call.expected)


def test_a_long_batch_is_the_same_in_chunks(computing_rig, monkeypatch):
    monkeypatch.setattr("fi_compat.versions.trtllm.workarounds._MAX_GRID_TILES", 48)
    before = computing_rig.native.calls
    for twists in ("quantized out", "bf16-logits", "pre-routed"):
        assert_right(*cases.run(cases.SMALL.but(twists, tokens=70), computing_rig.device)[1:])
    assert computing_rig.native.calls - before >= 9


def _not_gated(given):
    weights = given["gemm1_weights"]
    return {"activation_type": 6, "gemm1_weights": weights[:, : weights.shape[1] // 2].contiguous()}


def _one_shared_expert(given):
    names = (name for name in given if name.startswith("gemm"))
    longer = {name: given[name].new_zeros(257, *given[name].shape[1:]) for name in names}
    return longer | {"num_fused_shared_experts": 1}


def _mxfp8(given):
    def scales(values):
        shape = *values.shape[:-1], values.shape[-1] // 32
        return torch.full(shape, 127, dtype=torch.uint8)

    names = "hidden_states", "gemm1_weights", "gemm2_weights"
    return {f"{name}_scale": scales(given[name]) for name in names} | {"fp8_quantization_type": 2}


@pytest.mark.parametrize(
    ("case", "reshape"),
    [
        (cases.SMALL.but(format="static"), _not_gated),
        (cases.DEEPSEEK, _one_shared_expert),
        (cases.SMALL, _mxfp8),
        (cases.SMALL.but("pre-routed"), _mxfp8),
    ],
    ids=lambda each: getattr(each, "__name__", None) or str(each),
)
def test_options_that_reshape_the_weights_pass_the_newest_launcher(rig, case, reshape):
    if (rig.version, rig.level) != (str(NEWEST), "launcher"):
        pytest.skip("the stand-in GEMM cannot compute these, so only the checks can be run")
    call, before = call_for(case, layout="shuffled"), rig.native.calls
    assert call.through_drop_in(**reshape(call.arguments)).shape == call.values.shape
    assert rig.native.calls == before + 1
