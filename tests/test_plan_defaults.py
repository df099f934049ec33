"""No default plan keeps a known defect, for any built-in model, format and build."""

import dataclasses
import itertools

import pytest

from fi_compat import models, plan
from fi_compat.backends.base import ids
from fi_compat.backends.trtllm.support import recipe_of
from fi_compat.cli import drop_in
from fi_compat.spec import formats, gpus
from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm import kernels
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.defect import Call
from fi_compat.versions.trtllm.defects import DEFECTS
from fi_compat.versions.trtllm.remedies import Action
from tests.rig.matrix import PINS
from tests.support.builds import features_of

BUILDS = [*(name for name, pin in PINS.items() if not pin.nightly), "0.6.17"]
# Each of these costs time, or says what is unknown. None means a wrong row, a fault or a hang.
HARMLESS = {
    *("pre-routed-calls", "static-scales-unused", "narrow-tiles", "block-major-not-tuned"),
    *("pdl-partly-on", "tuning-limit-unused", "newer-build"),
}


def layers():
    for spec, format in itertools.product(models.MODELS.values(), kernels.KERNELS):
        prepared = dataclasses.replace(spec, format=format, static_scales=format.calibrated)
        yield from filter(None, (prepared, drop_in.layer_of(prepared)))


def defects_met(build, gpu, spec, recipe):
    """Judged from the records, and not from what the plan says of itself."""
    for setup in (recipe.from_logits, recipe.pre_routed, recipe.wide_logits):
        if isinstance(setup, CallSetup):
            for defect in DEFECTS.values():
                is_handled = defect.remedy in setup.remedies or defect.action in _EVERYWHERE
                is_harmful = defect.effect is not Effect.NONE and not is_handled
                if is_harmful and defect.affects(Call(build, spec, setup, gpu)):
                    yield defect.id
    if recipe.from_logits.rounds_logits and recipe.wide_logits is None:
        yield "logits-rounded"


_EVERYWHERE = Action.ROUTINE, Action.CHECK


@pytest.mark.parametrize("version", BUILDS)
def test_no_default_plan_can_give_a_wrong_row_a_fault_or_a_hang(version):
    build, on_flashinfer = features_of(version), 0
    gpus_ = ["b200", "b300"][: 1 + (version == "0.6.18")]
    for gpu, spec in itertools.product(map(gpus.named, gpus_), dict.fromkeys(layers())):
        chosen = plan.choose(build, gpu, spec)
        assert chosen.backend is not None
        assert set(ids(chosen.assessment.caveats)) <= HARMLESS
        if chosen.backend == "trtllm":
            on_flashinfer += 1
            assert not [*defects_met(build, gpu, spec, recipe_of(chosen.assessment))]
    assert on_flashinfer > 40


def test_a_named_routing_is_found_out():
    build, gpu, spec = features_of("0.5.3"), gpus.named("b200"), models.named("qwen3-next-80b")
    chosen = plan.choose(build, gpu, spec, routing="native")
    met = {"last-experts-capped", "logits-rounded"}
    assert set(defects_met(build, gpu, spec, recipe_of(chosen.assessment))) == met
    assert set(ids(chosen.assessment.caveats)) - HARMLESS == met


@pytest.mark.parametrize("version", BUILDS)
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3-next-80b"])
def test_qwen_stays_on_flashinfer(version, name):
    build, gpu, spec = features_of(version), gpus.named("b200"), models.named(name)
    in_nvfp4 = dataclasses.replace(spec, format=formats.NVFP4, static_scales=True)
    plans = [plan.choose(build, gpu, each) for each in (spec, drop_in.layer_of(spec), in_nvfp4)]
    assert {each.backend for each in plans} == {"trtllm"}
    # 0.4.1 routes at most 384 experts.
    calls = 2 if (version, name) == ("0.4.1", "qwen3-next-80b") else 1
    for recipe in (recipe_of(each.assessment) for each in plans[:2]):
        assert recipe.from_logits.calls == (recipe.wide_logits or recipe.from_logits).calls == calls
