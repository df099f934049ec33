"""What a plan says of a call setup: its workarounds, its caveats and its warnings."""

from collections.abc import Iterable, Iterator

from fi_compat import versions
from fi_compat.backends.base import Note
from fi_compat.spec import BLOCK, round_up
from fi_compat.versions.assumptions import holds
from fi_compat.versions.trtllm.call_setup import CallSetup, Recipe
from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.defects import affecting
from fi_compat.versions.trtllm.remedies import Action, Remedy


def workarounds(call: Call, recipe: Recipe, avoided: Iterable[Defect]) -> Iterator[Note]:
    """`avoided` are the defects that ruled out a more direct way."""
    _, spec, setup, _ = call
    for defect in (*avoided, *affecting(call, Action.MEND)):
        yield Note(defect.id, defect.remedy.text)
    if isinstance(wide := recipe.wide_logits, CallSetup):
        price = f", in {wide.calls} calls" * (wide.calls > 1)
        price += ", which are not tuned" * (Remedy.NO_TUNING in wide.remedies)
        yield Note("wide-logits", f"our router takes logits that are not bf16{price}")
    if setup.kind in ("topk-logits", "sigmoid-logits"):
        yield Note(
            "synthetic-logits", f"the choice is written as logits for {setup.method} routing"
        )
    if setup.most_late is not None:
        text = "the rare choices that FlashInfer would lose are computed by us, and added"
        yield Note("late-experts-added", text)
    if setup.calls > 1:
        text = f"{setup.calls} calls of up to {setup.slice_size} experts are summed"
        yield Note("expert-slices", text)
    if setup.rows > 1:
        yield Note("split-rows", f"each token becomes {setup.rows} rows of {setup.choices} choices")
    if setup.kernel.format is not spec.format and not spec.static_scales:
        text = "the block kernel runs these weights; the per-tensor one is static"
        yield Note("dynamic-scales", text)
    if spec.intermediate % BLOCK and not spec.drop_in:
        sizes = f"from {spec.intermediate} to {round_up(spec.intermediate, BLOCK)}"
        yield Note("padding", f"the intermediate size is padded {sizes}")
    if setup.padded_hidden:
        sizes = f"from {spec.hidden} to {setup.padded_hidden}"
        yield Note("padding", f"the hidden size is padded {sizes}")


def caveats(call: Call, recipe: Recipe) -> Iterator[Note]:
    (features, spec, setup, _), pre_routed = call, recipe.pre_routed
    if isinstance(recipe.wide_logits, str):
        yield Note("bf16-logits-only", f"other logits are refused, since {recipe.wide_logits}")
    elif setup.rounds_logits and recipe.wide_logits is None:
        yield Note(
            "logits-rounded",
            "logits are rounded to bf16, which gives some tokens other experts; "
            f"{_leave_it_to_us(call)}",
        )
    if pre_routed and pre_routed.calls > setup.calls:
        yield Note("pre-routed-calls", f"topk_ids input takes {pre_routed.calls} FlashInfer calls")
    if spec.static_scales and not setup.kernel.format.calibrated:
        yield Note("static-scales-unused", "activations get dynamic scales, one per 128 values")
    yield from tuning_warnings(call)
    if spec.hints.enable_pdl is False and holds(features, "pdl-always-on"):
        yield Note("pdl-partly-on", "before 0.6.14, enable_pdl=False reaches only the GEMMs")
    can_tune = "tune_max_num_tokens" in features.parameters[setup.function]
    if spec.hints.tune_max_num_tokens and not can_tune:
        yield Note("tuning-limit-unused", f"this build's {setup.function} has no tuning limit")
    if versions.is_newer(features):
        yield Note(
            "newer-build",
            f"FlashInfer {features.version} is newer than {versions.NEWEST}, "
            "the newest that fi_compat knows; leave the self-check on",
        )


def slowdowns(call: Call) -> Iterator[Note]:
    for defect in affecting(call, Action.MEND):
        if defect.remedy is Remedy.UNPAIRED_TILES:
            yield Note(
                "narrow-tiles",
                f"to avoid {defect.id}, tiles are held to "
                f"{call.setup.kernel.widest_unpaired_tile} rows, so long batches are "
                f"slower. FlashInfer {defect.first_good} needs no such limit.",
            )


def tuning_warnings(call: Call) -> Iterator[Note]:
    if not call.spec.drop_in:
        return
    for defect in affecting(call, Action.MEND):  # A drop-in call's weights cannot be repacked.
        if defect.remedy is Remedy.ROW_MAJOR and defect.present_in(call.features):
            yield warning(call, defect, "Pass weights in MajorK, or use fi_compat.prepare.")


def left_in_place(call: Call, defects: Iterable[Defect]) -> Iterator[Note]:
    """Warn of the defects of FlashInfer's routing, which the user has asked for by name."""
    way_out = _leave_it_to_us(call)
    return (warning(call, each, f"{way_out[0].upper()}{way_out[1:]}.") for each in defects)


def _leave_it_to_us(call: Call) -> str:
    setting = "FI_COMPAT_ROUTING=native" if call.spec.drop_in else 'routing="native"'
    return f"without {setting}, that does not happen"


def warning(call: Call, defect: Defect, way_out: str) -> Note:
    upgrade = f" First good release: {defect.first_good}." if defect.first_good else ""
    account = f"on FlashInfer {call.features.version}, for {defect.trigger}, {defect.symptom}."
    return Note(defect.id, f"{account} {way_out}{upgrade}")
