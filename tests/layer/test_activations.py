"""Other activations than plain SwiGLU, and biases, through every door that needs no FlashInfer."""

import dataclasses

import pytest
import torch

import fi_compat as fc
from fi_compat.layer import validation
from fi_compat.plan import choose
from fi_compat.spec import gpus
from tests.support import cases, dense, oracle, problems
from tests.support.builds import features_of
from tests.support.cases import ACTIVATION_CASE, ACTIVATIONS, CLAMPED, GEGLU, GPT_OSS, RELU2, STEP
from tests.support.flashinfer_calls import call_for, without_its_limit

pytestmark = pytest.mark.filterwarnings("ignore:.*is not applied:fi_compat.FiCompatWarning")
ROUTER = fc.SoftmaxRouter(4)
X, LOGITS = problems.activations(7, 256), problems.logits_for(ACTIVATION_CASE.rule, 7, 8)


def output(weights):
    return fc.fp8_moe(X, fc.prepare(weights, ROUTER), router_logits=LOGITS).float()


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("format", cases.FORMAT_NAMES)
def test_the_reference_is_exact(format, activation):
    got, expected = cases.run(
        ACTIVATION_CASE.but("pre-routed odd-ids", format=format, activation=activation)
    )[1:]
    assert oracle.relative_errors(got, expected)[1] < 0.005


@pytest.mark.parametrize("activation", [*ACTIVATIONS[:3], GEGLU], ids=str)
def test_these_cases_tell_their_activation_from_a_simpler_one(activation):
    simpler = (
        ACTIVATIONS[ACTIVATIONS.index(activation) - 1]
        if activation in ACTIVATIONS[1:3]
        else oracle.PLAIN
    )
    first, second = (
        cases.run(ACTIVATION_CASE.but(activation=each))[2] for each in (activation, simpler)
    )
    assert not oracle.is_right(first, second)


def test_these_cases_tell_the_cap_after_silu_from_the_one_before():
    after, before = (cases.run(ACTIVATION_CASE.but(activation=each))[2] for each in (STEP, CLAMPED))
    assert not oracle.is_right(after, before)


DROP_IN = [
    *(ACTIVATION_CASE.but(activation=activation) for activation in (*ACTIVATIONS[:2], GEGLU)),
    *(ACTIVATION_CASE.but(format=format, activation=RELU2) for format in ("static", "per-channel")),
    *(
        ACTIVATION_CASE.but(format=f, activation=activation)
        for f in problems.MICROSCALED
        for activation in ACTIVATIONS[2:]
    ),
    ACTIVATION_CASE.but("bf16-input pre-routed", format="mxfp4", activation=GPT_OSS),
    ACTIVATION_CASE.but(format="nvfp4", activation=oracle.Activation("ReLU2", biased=True)),
    ACTIVATION_CASE.but(format="mxfp8"),
    *(ACTIVATION_CASE.but(format=f, activation=STEP) for f in ("block", "static")),
]


@pytest.mark.parametrize("case", DROP_IN, ids=str)
def test_the_drop_in_honours_the_options_without_flashinfer(case):
    call = dataclasses.replace(call_for(case), rounds=False)
    result = call.through_drop_in()
    got = result[0] if isinstance(result, list) else result
    assert oracle.relative_errors(got, call.expected)[1] < 0.01


@pytest.mark.parametrize("format", ["block", "static", "mxfp8", "nvfp4"])
def test_a_step_call_without_a_limit_has_flashinfers_seven(format):
    call = dataclasses.replace(without_its_limit(ACTIVATION_CASE.but(format=format)), rounds=False)
    stepped, plain = (call.through_drop_in(activation_type=each) for each in (7, 3))
    stepped, plain = (each[0] if isinstance(each, list) else each for each in (stepped, plain))
    assert oracle.relative_errors(stepped, call.expected)[1] < 0.01
    assert not oracle.is_right(plain, call.expected)


def test_a_step_call_with_an_alpha_is_not_run_without_it():
    call = call_for(ACTIVATION_CASE.but(activation=STEP))
    with pytest.raises(fc.UnsupportedError, match="gemm1_alpha"):
        call.through_drop_in(gemm1_alpha=torch.full((8,), 1.702))


def test_the_drop_in_reads_a_limit_for_each_expert_at_every_call():
    call = call_for(ACTIVATION_CASE.but(activation=CLAMPED))
    clamped = call.through_drop_in()
    call.arguments["gemm1_clamp_limit"][call.ids[0]] = 1e4
    lifted, plain = call.through_drop_in(), call.through_drop_in(gemm1_clamp_limit=None)
    assert torch.equal(lifted[0], plain[0])
    assert not oracle.is_right(lifted[:1], clamped[:1])
    assert not torch.equal(lifted, plain)


def test_a_term_of_the_wrong_shape_is_named():
    with pytest.raises(fc.InputError, match=r"gemm1_alpha has shape \[3\].*each local expert"):
        call_for(ACTIVATION_CASE).through_drop_in(gemm1_alpha=torch.ones(3))


@pytest.mark.parametrize("activation", [GPT_OSS, oracle.Activation("ReLU2", biased=True)], ids=str)
@pytest.mark.parametrize("format", ["block", "per-channel", "nvfp4", "mxfp4"])
def test_ranks_sum_to_the_whole_and_count_the_down_bias_once(format, activation):
    weights = problems.experts(8, 256, 128, format, activation=activation).weights()
    total = sum(output(weights.shard(rank % 3, 3, rank // 3, 2)) for rank in range(6))
    assert oracle.relative_errors(total, output(weights))[1] < 0.01


@pytest.mark.parametrize("format", dense.KINDS)
@pytest.mark.parametrize("activation", [GPT_OSS, RELU2, STEP], ids=str)
def test_quantize_carries_the_activation_and_the_biases(format, activation):
    stored = problems.experts(8, 256, 128, "mxfp4", activation=activation)
    given = stored.weights()
    keywords = {name: getattr(given, name) for name in ("activation", "gate_up_bias", "down_bias")}
    made = dense.KINDS[format].quantize(*dense.matrices(given), **keywords)
    assert oracle.relative_errors(output(made), output(given))[0] < 0.2


def test_a_module_keeps_the_activation_and_saves_the_biases():
    weights = problems.experts(8, 256, 128, "mxfp4", activation=GPT_OSS).weights()
    module = fc.Experts(dataclasses.replace(weights, down_bias=0 * weights.down_bias), ROUTER)
    assert {"gate_up_bias", "down_bias"} < module.state_dict().keys()
    module.down_bias[:] = weights.down_bias
    module.down[3] = weights.down[3]
    assert torch.equal(module(X, router_logits=LOGITS).float(), output(weights))


def test_an_update_takes_new_terms_and_no_other_activation():
    weights = problems.experts(8, 256, 128, activation=CLAMPED).weights()
    layer, wider = (
        fc.prepare(weights, ROUTER),
        dataclasses.replace(weights, activation=fc.SwiGLU(limit=2)),
    )
    layer.update(wider)
    assert torch.equal(fc.fp8_moe(X, layer, router_logits=LOGITS).float(), output(wider))
    for activation, message in ((fc.GeGLU(), "activation='GeGLU'"), (fc.SwiGLU(), r"terms=\[\]")):
        with pytest.raises(fc.InputError, match=message):
            layer.update(dataclasses.replace(weights, activation=activation))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"activation": "gelu"}, r"activation is 'gelu'; expected one of fi_compat.SwiGLU"),
        (lambda: {"activation": fc.GeGLU}, r"fi_compat.GeGLU\(\)"),
        (lambda: {"activation": fc.ReLU2()}, "for ReLU2 has no gate rows"),
        (lambda: {"activation": fc.SwiGLU(limit=0)}, "limit is 0; .* or None for no limit"),
        (lambda: {"activation": fc.SwiGLUStep}, r"fi_compat.SwiGLUStep\(limit\)"),
        (lambda: {"activation": fc.SwiGLUStep(0)}, r"limit is 0; .* or SwiGLU\(\) for no limit"),
        (lambda: {"activation": fc.SwiGLUStep(None)}, "SwiGLUStep's limit is None"),
        (lambda: {"activation": fc.SwiGLU(alpha=None)}, "alpha is None"),
        (lambda: {"activation": fc.SwiGLU(beta=torch.nan)}, "beta is nan"),
        (lambda: {"down_bias": torch.zeros(8, 128)}, "a value for each row of down"),
        (lambda: {"down_bias": torch.full((8, 256), torch.inf)}, r"down_bias\[0, 0\] is inf"),
    ],
)
def test_bad_input_is_named_at_load(changes, message):
    with pytest.raises(fc.InputError, match=message):
        fc.prepare(
            dataclasses.replace(problems.experts(8, 256, 128).weights(), **changes()), ROUTER
        )


@pytest.mark.parametrize(
    ("version", "format", "activation", "objection"),
    [
        ("0.6.15", "block", CLAMPED, "no gemm1_clamp_limit; FlashInfer 0.6.18"),
        ("0.6.18", "block", CLAMPED, None),
        ("0.7.8", "block", GEGLU, "block FP8 kernel has no GeGLU"),
        ("0.7.8", "block", GPT_OSS, "applies no down_bias or gate_up_bias"),
        ("0.6.2", "static", RELU2, "has no ReLU2"),
        ("0.6.3", "static", RELU2, None),
        ("0.4.1", "nvfp4", GEGLU, None),
        ("0.6.2", "nvfp4", GPT_OSS, "nvfp4-bias-ignored"),
        ("0.6.3", "nvfp4", GPT_OSS, None),
        ("0.4.1", "mxfp4", GPT_OSS, None),
        ("0.7.8", "block", STEP, "block FP8 kernel has no SwiGLUStep"),
        ("0.7.8", "mxfp4", STEP, "MXFP4 kernel has no SwiGLUStep"),
        ("0.7.2", "nvfp4", STEP, "no SwiGLUStep; FlashInfer 0.7.2.post1 is the first"),
        *(("0.7.8", format, STEP, None) for format in ("static", "mxfp8", "nvfp4")),
        ("0.7.8", "static", CLAMPED, "applies no limit"),
        ("0.6.12", "mxfp8", CLAMPED, "has no gemm1_clamp_limit"),
    ],
    ids=str,
)
def test_where_flashinfer_lacks_it_the_plan_says_so_and_triton_runs(
    version, format, activation, objection
):
    spec = validation.spec_of(
        problems.experts(8, 512, 128, format, activation=activation).weights(), ROUTER, False
    )
    plan = choose(features_of(version), gpus.named("b200"), spec)
    assert plan.backend == ("triton" if objection else "trtllm")
    assert (objection or "") in str(plan)


@pytest.mark.parametrize(
    ("format", "activation"),
    [("nvfp4", fc.SwiGLU(limit=1.0)), ("nvfp4", fc.SwiGLUStep(1)), ("static", fc.SwiGLUStep(1))],
)
def test_a_limit_over_two_global_scales_is_not_given_to_flashinfer(format, activation):
    weights = problems.experts(8, 512, 128, format).weights()
    limited = dataclasses.replace(weights, activation=activation)
    plan = choose(
        features_of("0.7.8"), gpus.named("b200"), validation.spec_of(limited, ROUTER, False)
    )
    assert (plan.backend, "one global scale" in str(plan)) == ("triton", True)


def test_geglu_keeps_its_digits_for_very_low_gates():
    from fi_compat.numerics import activations

    first = torch.tensor([[-6.0, -5.5, -1.0, 2.0, 1, 1, 1, 1]])
    got, right = activations.apply(fc.GeGLU, first), oracle.Activation("GeGLU")(first.double())
    torch.testing.assert_close(got[:, :3].double(), right[:, :3], rtol=0.05, atol=0)
    torch.testing.assert_close(got.double(), right, rtol=1e-5, atol=1e-12)
