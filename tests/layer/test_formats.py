"""What the plan, the call and the self-check say of per-channel, MXFP8 and NVFP4 weights."""

import dataclasses
import re

import pytest
import torch

import fi_compat as fc
from fi_compat import models
from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.layer import self_check
from fi_compat.layer.preparation import bind_weights
from fi_compat.plan import choose, refusal
from fi_compat.spec import formats
from tests.support import cases, graphs, problems
from tests.support.builds import copy_of, features_of
from tests.support.oracle import FP8
from tests.test_plan import B200, PINS, RELEASES, ids, setup_of


def layer(format, name="deepseek-v3", **changes):
    changes = {"format": formats.named(format), "static_scales": format == "nvfp4"} | changes
    return dataclasses.replace(models.named(name), **changes)


@pytest.mark.parametrize("version", RELEASES)
def test_every_model_runs_on_flashinfer_from_the_release_that_has_its_format(version):
    for format in cases.ROW_SCALED_FORMATS:
        plans = [choose(features_of(version), B200, layer(format, name)) for name in models.MODELS]
        expected = "trtllm" if PINS[version].has(format) else "triton"
        assert {plan.backend for plan in plans} == {expected}


def test_a_per_channel_kernel_with_a_static_intermediate_scale_is_not_used(tmp_path):
    """0.7.0 has the same functions, and lacks this call."""
    folder = copy_of("0.7.8", tmp_path, lambda n, t: t.replace("invokePerTokenQuantization", "f"))
    plan = choose(fc.probe(folder), B200, layer("per-channel"))
    assert plan.backend == "triton"
    assert "0.7.1 is the first" in plan.rejected[0].objections[0]


def test_a_refusal_names_the_cause_and_the_way_out():
    build, spec = features_of("0.7.8"), layer("nvfp4", static_scales=False)
    text = str(refusal(choose(build, B200, spec, "trtllm"), build, B200, spec))
    assert "quantize(..., sample=x)" in text
    assert 'backend="triton"' in text.splitlines()[-1]


@pytest.mark.parametrize(
    ("version", "hidden", "padded"),
    [("0.6.3", 2688, 3072), ("0.6.3", 2816, 3072), ("0.6.5", 2688, 2816), ("0.6.5", 2816, 0)],
)
def test_nvfp4_is_padded_no_further_than_the_build_needs(version, hidden, padded):
    plan = choose(features_of(version), B200, layer("nvfp4", hidden=hidden))
    assert setup_of(plan).padded_hidden == padded
    assert ("padding" in ids(plan.workarounds)) == bool(padded)


@pytest.mark.parametrize(
    ("version", "format", "defect"),
    [
        ("0.4.1", "nvfp4", "fp4-tuned-for-another-tile"),
        ("0.6.7", "nvfp4", "split-k-tactics"),
        ("0.6.7", "mxfp8", "split-k-tactics"),
    ],
)
def test_tuning_defects_reach_the_plan(version, format, defect):
    assert defect in ids(choose(features_of(version), B200, layer(format)).workarounds)
    assert defect not in ids(choose(features_of("0.7.8"), B200, layer(format)).workarounds)


def test_nvfp4_chunks_stay_below_the_launcher_s_int32():
    spec = layer("nvfp4", "llama4-scout")
    tokens = setup_of(choose(features_of("0.6.7"), B200, spec)).max_tokens
    assert 2**30 < tokens * spec.hidden < 2**31


@pytest.mark.parametrize(
    ("format", "x_scale", "message"),
    [
        ("mxfp8", torch.ones(4, 8), "x_scale has dtype torch.float32; expected torch.uint8"),
        ("mxfp8", torch.ones(8, 4, dtype=torch.uint8), "expected [4, 8]"),
        ("nvfp4", None, "NVFP4 weights expect x in bf16 or fp16"),
    ],
)
def test_quantised_input_of_the_wrong_kind(format, x_scale, message):
    prepared = fc.prepare(problems.experts(8, 256, 128, format).weights(), fc.SoftmaxRouter(2))
    x, logits = torch.ones(4, 256).to(FP8), torch.zeros(4, 8)
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        fc.fp8_moe(x, prepared, router_logits=logits, x_scale=x_scale)


def test_mxfp8_input_is_not_rounded_twice_to_take_a_weight():
    with pytest.raises(fc.FiCompatError, match="this router weights the input"):
        cases.run(cases.LLAMA4.but("quantized", format="mxfp8"))


def test_nvfp4_layers_share_one_compilation():
    graphs.check_one_compilation(cases.SMALL.but(format="nvfp4", experts=8), "cpu", "eager")


@pytest.mark.parametrize("top_k", [1, 8])
def test_the_nvfp4_tolerance_allows_other_rounding_and_no_wrong_expert(top_k):
    weights = problems.experts(16, 256, 128, "nvfp4").weights()
    bound = bind_weights(weights, fc.SoftmaxRouter(top_k), "reference")
    stored, down = bound.tensors, bound.tensors.second
    reference = ReferenceRunner(bound.executor.spec, rounds=True)

    def mismatch(**changes):
        changed = stored._replace(second=down._replace(**changes))
        return self_check.Comparison(reference, changed, reference, stored).outcome().mismatch

    assert mismatch(input_scale=down.input_scale * 1.045) is None
    one_wrong = down.values.clone()
    one_wrong[5] = one_wrong[6]
    assert mismatch(values=one_wrong if top_k > 1 else down.values.roll(1, 0))
