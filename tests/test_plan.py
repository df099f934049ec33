import dataclasses

import pytest
from packaging.version import Version

import fi_compat as fc
from fi_compat import models
from fi_compat.backends.registry import BACKENDS
from fi_compat.backends.trtllm.support import recipe_of
from fi_compat.features import Table
from fi_compat.plan import choose, refusal
from fi_compat.spec import formats, gpus
from fi_compat.spec.activations import Activation
from fi_compat.spec.layer import Hints
from fi_compat.versions.trtllm.defects import DEFECTS
from fi_compat.versions.trtllm.remedies import Remedy
from tests.rig.matrix import PINS
from tests.rig.triggers import TRIGGERS
from tests.support.builds import copy_of, features_of, stamped

B200 = gpus.named("b200")
RELEASES = [name for name, pin in PINS.items() if not pin.nightly]
NEXT = models.named("qwen3-next-80b")
_MXFP8 = {"options": frozenset({"fp8_quantization_type"})}

_NVFP4 = {"format": formats.NVFP4, "static_scales": True}
_PER_TOKEN = _NVFP4 | {"options": frozenset({"per_token_scale"})}


def ids(texts):
    return [text.partition(":")[0] for text in texts]


def setup_of(plan):
    return recipe_of(plan.assessment).from_logits


@pytest.mark.parametrize("version", RELEASES)
def test_every_model_runs_on_flashinfer(version):
    plans = {name: choose(features_of(version), B200, spec) for name, spec in models.MODELS.items()}
    assert {plan.backend for plan in plans.values()} == {"trtllm"}
    assert plans["qwen3-30b-a3b"].routing == "native"
    is_ours = Version(version) < Version("0.6.7")
    assert (plans["qwen3-next-80b"].routing == "external") == is_ours
    assert (plans["qwen3-coder-480b"].routing == "native") == (Version(version) >= Version("0.6.7"))


def test_the_newest_build_takes_one_call_and_leaves_no_defect():
    for spec in models.MODELS.values():
        plan = choose(features_of("0.7.8"), B200, spec)
        assert (plan.assessment.from_logits, plan.assessment.warnings) == ((1, 1), ())
        is_plain = set(ids(plan.workarounds)) <= {"short-intermediates"}
        assert (plan.routing == "native") == (spec.routing.score == "softmax") == is_plain


@pytest.mark.parametrize("version", ["0.4.1", "0.5.0", "0.6.2"])
@pytest.mark.parametrize("name", ["kimi-k2", "llama4-maverick"])
def test_a_rank_that_holds_every_expert_needs_no_spare_columns(version, name):
    plan = choose(features_of(version), B200, models.named(name))
    assert (plan.routing, plan.assessment.from_logits) == ("external", (1, 1))


def test_native_routing_can_be_asked_for_and_then_warns():
    plan = choose(features_of("0.7.8"), B200, models.named("deepseek-v3"), routing="native")
    assert [note.id for note in plan.assessment.warnings] == [
        *("large-bias", "grouped-bias-rounded", "sigmoid-through-tanh")
    ]


def test_an_option_that_rules_our_router_out_leaves_no_defect_in():
    options = frozenset({"valid_hidden_size"})
    spec = dataclasses.replace(models.named("deepseek-v3"), options=options, drop_in=True)
    build = features_of("0.7.8")
    routed = "trtllm_fp8_block_scale_routed_moe"
    older = tuple(name for name in build.parameters[routed] if name not in options)
    build = dataclasses.replace(build, parameters=Table({**build.parameters, routed: older}))
    message = str(refusal(choose(build, B200, spec), build, B200, spec))
    for part in ("grouped-bias-rounded", "has no valid_hidden_size", 'routing="native" can run it'):
        assert part in message


def test_logits_are_rounded_only_where_native_routing_is_named():
    def notes(version, routing):
        plan = choose(features_of(version), B200, models.named("qwen3-30b-a3b"), routing=routing)
        return {*ids(plan.caveats + plan.workarounds)} & {"logits-rounded", "wide-logits"}

    assert notes("0.6.7", "auto") == {"wide-logits"}
    assert notes("0.6.7", "native") == {"logits-rounded"}
    assert notes("0.6.7", "external") == notes("0.6.8", "auto") == set()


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
        ("0.6.17", _PER_TOKEN, "per-token-tile-192-nan", ("0.6.18", _PER_TOKEN)),
        ("0.6.17", _PER_TOKEN, "per-token-tile-192-nan", ("0.6.17", _NVFP4)),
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
