"""What a change of build does to one model, and whether that is worse."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from fi_compat import plan
from fi_compat.features import Features
from fi_compat.gpus import Gpu
from fi_compat.plan import Plan
from fi_compat.spec import LayerSpec

# The first says only what fi_compat knows, and the calls are counted where they are made.
_NO_LOSS = {"newer-build", "pre-routed-calls"}
_Cost = tuple[int, int]


@dataclass(frozen=True)
class Impact:
    old: Plan
    new: Plan
    worse: tuple[str, ...]
    better: tuple[str, ...]

    @property
    def verdict(self) -> Literal["worse", "better", "changed", "same"]:
        """No gain makes up for a loss."""
        if self.worse or self.better:
            return "worse" if self.worse else "better"
        old, new = ((way(p), ids(p.workarounds), ids(p.caveats)) for p in (self.old, self.new))
        return "same" if old == new else "changed"


def assess(old: Features, new: Features, gpu: Gpu | None, spec: LayerSpec) -> Impact:
    before, after = plan.choose(old, gpu, spec), plan.choose(new, gpu, spec)
    worse = [*_slower(before, after), *_calls(before, after, operator.gt)]
    worse += [f"gains {text}" for text in _caveats_gained(before, after, new, gpu, spec)]
    better = [f"{way(after)} in place of {way(before)}"] * any(_slower(after, before))
    better += _calls(before, after, operator.lt)
    lost = _caveats_gained(after, before, old, gpu, spec)
    better += [f"is rid of {name}" for name in ids(lost)]
    return Impact(before, after, tuple(worse), tuple(better))


def ids(texts: Iterable[str]) -> list[str]:
    return [text.partition(":")[0] for text in texts]


def way(chosen: Plan) -> str:
    """Such as `trtllm external, 2 calls`."""
    if chosen._recipe is None:
        return chosen.backend or "no backend"
    calls = chosen._recipe.from_logits.calls
    return f"{chosen.backend} {chosen.routing}" + f", {calls} calls" * (calls > 1)


def _slower(before: Plan, after: Plan) -> Iterator[str]:
    def place(chosen: Plan) -> tuple[int, bool]:
        return (*plan.BACKENDS, None).index(chosen.backend), chosen.routing != "native"

    if place(after) > place(before):
        lost = (
            r for r in after.rejected if (r.backend, r.routing) == (before.backend, before.routing)
        )
        reasons = "; ".join(text for each in lost for text in each.objections)
        yield f"{way(after)} in place of {way(before)}, because: {reasons}"


def _calls(before: Plan, after: Plan, differs: Callable[[_Cost, _Cost], bool]) -> Iterator[str]:
    if before._recipe is None or after._recipe is None:
        return
    for label, old, new in (
        ("logits", before._recipe.from_logits, after._recipe.from_logits),
        ("topk_ids", before._recipe.pre_routed, after._recipe.pre_routed),
    ):
        if old and new and differs((new.calls, new.rows), (old.calls, old.rows)):
            now, was = (
                f"{route.calls} call{'s' * (route.calls > 1)}"
                + f" of {route.rows} rows a token" * (route.rows > 1)
                for route in (new, old)
            )
            yield f"given {label}, {now} in place of {was}"


def _caveats_gained(
    before: Plan, after: Plan, build: Features, gpu: Gpu | None, spec: LayerSpec
) -> list[str]:
    """Compare like with like: a caveat of a faster way is no loss while the old way stays open."""
    if before.backend is None or before.routing is None:
        return []
    alike = plan.choose(build, gpu, spec, before.backend, before.routing)
    unavoidable = ids((alike if alike.backend else after).caveats)
    return [
        text
        for name, text in zip(ids(after.caveats), after.caveats, strict=True)
        if name in unavoidable and name not in {*ids(before.caveats), *_NO_LOSS}
    ]
