"""What a change of build does to one model, and whether that is worse."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from fi_compat import plan
from fi_compat.backends.base import Cost, Note, ids
from fi_compat.backends.registry import BACKENDS
from fi_compat.cli.outcomes import way
from fi_compat.features import Features
from fi_compat.plan import Choice
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu

# Caveats that are no loss: newer-build is about our knowledge, and `_calls` counts the calls.
_NO_LOSS = {"newer-build", "pre-routed-calls"}


@dataclass(frozen=True)
class Impact:
    old: Choice
    new: Choice
    worse: tuple[str, ...]
    better: tuple[str, ...]

    @property
    def verdict(self) -> Literal["worse", "better", "changed", "same"]:
        """No gain makes up for a loss."""
        if self.worse or self.better:
            return "worse" if self.worse else "better"
        old, new = (
            (way(each), ids(each.assessment.workarounds), ids(each.assessment.caveats))
            for each in (self.old, self.new)
        )
        return "same" if old == new else "changed"


def assess(old: Features, new: Features, gpu: Gpu | None, spec: LayerSpec) -> Impact:
    before, after = plan.choose(old, gpu, spec), plan.choose(new, gpu, spec)
    worse = [*_slower(before, after), *_calls(before, after, operator.gt)]
    worse += [f"gains {note}" for note in _caveats_gained(before, after, new, gpu, spec)]
    better = [f"{way(after)} in place of {way(before)}"] * any(_slower(after, before))
    better += _calls(before, after, operator.lt)
    better += [f"is rid of {name}" for name in ids(_caveats_gained(after, before, old, gpu, spec))]
    return Impact(before, after, tuple(worse), tuple(better))


def _slower(before: Choice, after: Choice) -> Iterator[str]:
    def place(chosen: Choice) -> tuple[int, bool]:
        return (*BACKENDS, None).index(chosen.backend), chosen.routing != "native"

    if place(after) > place(before):
        lost = (
            r for r in after.rejected if (r.backend, r.routing) == (before.backend, before.routing)
        )
        reasons = "; ".join(text for each in lost for text in each.objections)
        yield f"{way(after)} in place of {way(before)}, because: {reasons}"


def _calls(before: Choice, after: Choice, differs: Callable[[Cost, Cost], bool]) -> Iterator[str]:
    for label, old, new in (
        ("logits", before.assessment.from_logits, after.assessment.from_logits),
        ("topk_ids", before.assessment.pre_routed, after.assessment.pre_routed),
    ):
        if old and new and differs(new, old):
            now, was = (
                f"{cost.calls} call{'s' * (cost.calls > 1)}"
                + f" of {cost.rows_per_token} rows a token" * (cost.rows_per_token > 1)
                for cost in (new, old)
            )
            yield f"given {label}, {now} in place of {was}"


def _caveats_gained(
    before: Choice, after: Choice, build: Features, gpu: Gpu | None, spec: LayerSpec
) -> list[Note]:
    """Compare like with like: a caveat of a faster way is no loss while the old way stays open."""
    if before.backend is None or before.routing is None:
        return []
    alike = plan.choose(build, gpu, spec, before.backend, before.routing)
    unavoidable = set(ids((alike if alike.backend else after).assessment.caveats))
    gained = unavoidable - {*ids(before.assessment.caveats), *_NO_LOSS}
    return [note for note in after.assessment.caveats if note.id in gained]
