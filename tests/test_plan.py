import dataclasses

import pytest
from packaging.version import Version

import fi_compat as fc
from fi_compat import models
from fi_compat.backends.registry import BACKENDS
from fi_compat.backends.trtllm.support import recipe_of
from fi_compat.plan import choose, refusal
from fi_compat.spec import Layout, gpus
from fi_compat.spec.activations import Activation
from fi_compat.spec.layer import Hints
from fi_compat.versions.defects import DEFECTS
from fi_compat.versions.remedies import Remedy
from tests.builds import copy_of, features_of, stamped
from tests.rig.matrix import PINS
from tests.rig.triggers import TRIGGERS

B200 = gpus.named("b200")
RELEASES = [name for name, pin in PINS.items() if not pin.nightly]
NEXT = models.named("qwen3-next-80b")
_MXFP8 = {"options": frozenset({"fp8_quantization_type"})}


def ids(texts):
    return [text.partition(":")[0] for text in texts]


def setup_of(plan):
    return recipe_of(plan.assessment).from_logits


@pytest.mark.parametrize("version", RELEASES)
def test_every_model_runs_on_flashinfer(version):
    plans = {name: choose(features_of(version), B200, spec) for name, spec in models.MODELS.items()}
    assert {plan.backend for plan in plans.values()} == {"trtllm"}
    assert plans["qwen3-30b-a3b"].routing == "native"
    is_ours = version == "0.4.1" or Version("0.6.3") <= Version(version) < Version("0.6.7")
    assert (plans["qwen3-next-80b"].routing == "external") == is_ours
    assert (plans["qwen3-coder-480b"].routing == "native") == (Version(version) >= Version("0.6.7"))


def test_the_newest_build_takes_one_call_and_leaves_no_defect():
    for spec in models.MODELS.values():
        plan = choose(features_of("0.7.8"), B200, spec)
        assert (plan.assessment.from_logits, plan.assessment.warnings) == ((1, 1), ())
        is_plain = set(ids(plan.workarounds)) <= {"short-intermediates"}
        assert (plan.routing == "native") == (spec.routing.score == "softmax") == is_plain


@pytest.mark.parametrize("version", RELEASES)
@pytest.mark.parametrize("name", models.MODELS)
def test_a_routing_defect_stays_only_where_avoiding_it_takes_a_further_call(version, name):
    auto, external = (
        choose(features_of(version), B200, models.named(name), routing=routing)
        for routing in ("auto", "external")
    )
    staying = set(auto.assessment.warnings) - set(external.assessment.warnings)
    assert not staying or external.assessment.from_logits.calls > 1
    is_capped = name == "qwen3-next-80b" and Version("0.5.0") <= Version(version) <= Version(
        "0.6.2"
    )
    is_split = name == "llama4-maverick" and Version(version) < Version("0.5.3")
    expected = ["last-experts-capped"] * is_capped + ["sigmoid-through-tanh"] * is_split
    assert [note.id for note in staying] == expected
    assert all('routing="external" avoids it, in ' in note.text for note in staying)


def test_native_routing_can_be_asked_for_and_then_warns():
    plan = choose(features_of("0.7.8"), B200, models.named("deepseek-v3"), routing="native")
    assert [note.id for note in plan.assessment.warnings] == [
        *("large-bias", "grouped-bias-rounded", "sigmoid-through-tanh")
    ]


def test_an_option_that_needs_native_routing_is_named_in_the_warning():
    options = frozenset({"num_fused_shared_experts"})
    spec = dataclasses.replace(models.named("deepseek-v3"), options=options, given_layout=Layout())
    plan = choose(features_of("0.7.8"), B200, spec)
    assert plan.routing == "native"
    assert "has no num_fused_shared_experts" in plan.assessment.warnings[0].text


def test_rounded_logits_are_declared_and_can_be_avoided():
    assert "logits-rounded" in ids(choose(features_of("0.6.2"), B200, NEXT).caveats)
    assert "logits-rounded" not in ids(choose(features_of("0.6.8"), B200, NEXT).caveats)
    external = choose(features_of("0.6.3"), B200, NEXT, routing="external")
    assert not {"logits-rounded", "last-experts-capped"} & set(ids(external.caveats))


@pytest.mark.parametrize(
    ("gpu", "version", "backend"),
    [
        ("gb300", "0.4.1", "trtllm"),
        ("sm_107", "0.6.15", "triton"),
        ("sm_107", "0.6.18", "trtllm"),
        ("NVIDIA H100", "0.7.8", "triton"),
        ("rtx5090", "0.6.12", "triton"),
        ("a100", "0.7.8", None),
        ("cpu", "0.7.8", "reference"),
    ],
)
def test_backend_by_gpu(gpu, version, backend):
    assert choose(features_of(version), gpus.named(gpu), NEXT).backend == backend


def test_a_refusal_lists_every_objection_of_every_backend():
    build, gpu = features_of("0.4.1"), gpus.named("a100")
    message = str(refusal(choose(build, gpu, NEXT), build, gpu, NEXT))
    for part in ("need sm_100", "at most 128 experts", "triton: needs FP8", "reference: too slow"):
        assert part in message
    assert 'backend="reference"' in message.splitlines()[-1]


def test_what_is_named_is_never_swapped():
    assert choose(features_of("0.7.8"), gpus.named("h100"), NEXT, "trtllm").backend is None
    assert choose(features_of("0.4.1"), B200, NEXT, routing="native").backend is None


def test_a_newer_build_is_used_with_a_caveat(tmp_path):
    plan = choose(fc.probe(copy_of("0.7.8", tmp_path, stamped("0.9.0"))), B200, NEXT)
    assert (plan.backend, ids(plan.caveats)) == ("trtllm", ["newer-build"])


def test_a_new_required_argument_rules_the_build_out(tmp_path):
    def edit(name, text):
        start = "\ndef trtllm_fp8_block_scale_moe("
        return text.replace(start, f"{start}mood,")

    plan = choose(fc.probe(copy_of("0.6.2", tmp_path, edit)), B200, NEXT)
    assert plan.backend == "triton"
    assert "requires mood" in plan.rejected[0].objections[0]


@pytest.mark.parametrize(("version", "kind"), [("0.7.8", "packed"), ("0.5.3", "topk-logits")])
def test_without_its_cpp_a_build_is_used_cautiously(tmp_path, version, kind):
    folder = copy_of(version, tmp_path, lambda name, text: text if name.endswith(".py") else None)
    plan = choose(fc.probe(folder), B200, NEXT)
    setup = setup_of(plan)
    assert (plan.routing, setup.kind) == ("external", kind)
    assert (setup.columns <= 128, setup.top_k <= 8) == (True, True)
    assert Remedy.CHUNK_BY_ROWS in setup.remedies
    assert setup.logits != "bf16-in-fp32"  # Wrong on every build that does not need it.


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-coder-480b"])
def test_chunks_stay_below_the_int32_limit(name):
    spec = models.named(name)
    tokens = setup_of(choose(features_of("0.6.5"), B200, spec)).max_tokens
    rows = tokens * spec.routing.top_k + 127 * spec.num_experts
    assert 2**29 < rows * 2 * spec.intermediate < 2**31


@pytest.mark.parametrize(
    ("version", "changes", "defect", "spared"),
    [
        ("0.6.5", {}, "tuned-tile-not-found", ("0.6.6", {})),
        ("0.6.7", _MXFP8, "split-k-tactics", ("0.6.11", _MXFP8)),
        ("0.6.7", _MXFP8, "split-k-tactics", ("0.6.7", {})),
        ("0.5.3", {}, "activation-unset-slots", ("0.6.0", {})),
    ],
)
def test_defects_without_a_trigger_reach_the_plan(version, changes, defect, spared):
    def notes(version, changes):
        plan = choose(features_of(version), B200, dataclasses.replace(NEXT, **changes))
        assert plan.backend == "trtllm"
        return ids(plan.workarounds + plan.caveats)

    assert defect in notes(version, changes)
    assert defect not in notes(*spared)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("changes", "objection"),
    [
        ({"format": dataclasses.replace(NEXT.format, title="INT3")}, "has no INT3 kernel"),
        ({"activation": type("Tanh", (Activation,), {})}, "has no Tanh activation; it runs SwiGLU"),
    ],
)
def test_a_backend_refuses_what_it_has_not_listed(backend, changes, objection):
    plan = choose(features_of("0.7.8"), B200, dataclasses.replace(NEXT, **changes), backend)
    assert plan.backend is None
    assert all(objection in each.objections[0] for each in plan.rejected)


@pytest.mark.parametrize("defect", DEFECTS.values(), ids=DEFECTS)
def test_a_defect_s_record_agrees_with_the_releases(defect):
    releases = *RELEASES, "0.6.17"  # No pinned build has pdl-on-sm107.
    present = [Version(name) for name in releases if defect.present_in(features_of(name))]
    assert present
    if defect.first_good:
        assert max(present) < Version(defect.first_good)
    else:
        assert Version(RELEASES[-1]) in present
    if defect.evidence == "hopper":
        assert defect.id in {trigger.defect for trigger in TRIGGERS.values()}


def test_only_triton_promises_batch_invariance():
    spec = dataclasses.replace(NEXT, hints=Hints(batch_invariant=True))
    plan = choose(features_of("0.7.8"), B200, spec)
    assert plan.backend == "triton"
    assert "cannot promise batch_invariant=True" in plan.rejected[0].objections[0]
    assert choose(features_of("0.7.8"), None, spec, "reference").backend is None
