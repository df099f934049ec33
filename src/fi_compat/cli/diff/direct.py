"""What a change of build does to code that calls FlashInfer itself for one model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fi_compat.backends.trtllm.direct import Forecast, forecast
from fi_compat.cli import cutlass
from fi_compat.cli.diff.changes import Changes
from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu
from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.defect import Defect

# What a call may spell as a number, beside its routing method: any member of these enums,
_PASSED_ENUMS = "WeightLayout", "Fp8QuantizationType"
# and these members of the activations' enums.
_PASSED_MEMBERS = "Swiglu", "SwiGlu"


@dataclass(frozen=True)
class DirectImpact:
    old: Forecast
    new: Forecast
    worse: tuple[str, ...]
    better: tuple[str, ...]
    edits: tuple[str, ...]
    """Those of `worse` that a change to the calling code puts right."""

    @property
    def verdict(self) -> str:
        return "worse" if self.worse else "better" if self.better else "same"

    def to_dict(self) -> dict[str, Any]:
        return {"edits": self.edits} | {
            side: {
                "outcome": each.outcome,
                "objections": each.objections,
                "defects": [defect.id for defect in each.defects],
            }
            for side, each in (("old", self.old), ("new", self.new))
        }


def assess(
    old: Features, new: Features, changes: Changes, gpu: Gpu | None, spec: LayerSpec, tp: int
) -> DirectImpact:
    before, after = forecast(old, gpu, spec), forecast(new, gpu, spec)
    worse, better = [], []
    if after.objections and not before.objections:
        worse.append(f"the call is refused, because: {'; '.join(after.objections)}")
    if not after.objections:
        worse += [f"gains {each.id}: {each.symptom}" for each in _gained(before, after)]
        better += [f"is rid of {each.id}" for each in _gained(after, before)]
        better += ["the call is accepted"] * bool(before.objections)
        if before.outcome == "raises" != after.outcome:  # An error is better than what it hid.
            hidden = (each for each in after.defects if each in before.defects)
            worse += [
                f"now runs, and meets {each.id}: {each.symptom}"
                for each in hidden
                if each.effect is not Effect.NONE
            ]
    was, now = (cutlass.outlook(build, gpu, spec, tp) for build in (old, new))
    if was and now:
        worse += [f"gains {d.id}: {d.symptom}" for d in now.direct if d not in was.direct]
        better += [f"is rid of {each.id}" for each in was.direct if each not in now.direct]
    edits: tuple[str, ...] = ()
    if before.setup and after.setup and not (before.objections or after.objections):
        edits = tuple(_edits_needed(changes, before.setup, after.setup))
    return DirectImpact(before, after, (*worse, *edits), tuple(better), edits)


def _gained(before: Forecast, after: Forecast) -> list[Defect]:
    return [each for each in after.defects if each not in before.defects]


def _edits_needed(changes: Changes, old: CallSetup, new: CallSetup) -> Iterator[str]:
    """Changes that can break the old call as it is written."""
    for each in changes.arguments:
        if each.function != old.function:
            continue
        for verb, names in (
            ("drops", each.removed),
            ("now requires", each.now_required),
            ("moves", each.moved[:1]),
        ):
            if names:
                yield f"{each.function} {verb} {', '.join(names)}"
    for member in changes.enums:
        is_passed = member.enum in _PASSED_ENUMS or member.member in (old.method, *_PASSED_MEMBERS)
        if is_passed and member.old is not None:
            yield member.loss()
    was, now = (each.logits.removeprefix("bf16-in-") for each in (old, new))
    if now not in (was, "either"):
        yield f"the logits must now be {now}"
    if old.groups != new.groups and None not in new.groups:
        yield f"n_group and topk_group must now be {new.groups[0]} and {new.groups[1]}"
