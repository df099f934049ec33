"""Weighs builds against one another, for a set of models."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fi_compat import plan, versions
from fi_compat.backends.registry import BACKENDS
from fi_compat.cli.cutlass import FLASHINFER, Outlook, outlook
from fi_compat.cli.engines import Verdict
from fi_compat.features import Features
from fi_compat.plan import Choice
from fi_compat.probing.identity import parse_version
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu


class Contender(NamedTuple):
    build: Features
    plans: Mapping[str, Choice]
    cutlass: Mapping[str, Outlook | None]
    engines: Sequence[Verdict] = ()

    @property
    def is_fit(self) -> bool:
        problems = *self.build.problems, *(line for each in self.engines for line in each.findings)
        return not problems and all(each.backend for each in self.plans.values())

    @property
    def costs(self) -> dict[str, int]:
        """By what it is to have less of them. Each outweighs all those after it."""
        plans = self.plans.values()
        costs = [each.assessment.from_logits for each in plans]
        order = *BACKENDS, None
        return {
            "has a faster backend": sum(order.index(each.backend) for each in plans),
            "leaves the CUTLASS MoE fewer defects that have no remedy": sum(
                len(each.unmended) for each in self.cutlass.values() if each
            ),
            "needs fewer remedies that slow long batches": sum(map(is_slowed, plans)),
            "leaves the engine fewer fallbacks": sum(len(each.fallbacks) for each in self.engines),
            "takes fewer FlashInfer calls": sum(c.calls * c.rows_per_token for c in costs if c),
            "is no newer than the releases that fi_compat knows": versions.is_newer(self.build),
            "routes more of the models itself": sum(each.routing != "native" for each in plans),
        }


def is_slowed(chosen: Choice) -> bool:
    """A default plan keeps no defect, so all that it can warn of is a remedy's price."""
    return bool(chosen.assessment.warnings)


def contender(
    build: Features,
    gpu: Gpu | None,
    specs: Mapping[str, LayerSpec],
    tp: int,
    engines: Sequence[Verdict] = (),
) -> Contender:
    plans = {name: plan.choose(build, gpu, spec) for name, spec in specs.items()}
    outlooks = {name: outlook(build, gpu, spec, tp) for name, spec in specs.items()}
    return Contender(build, plans, outlooks, engines)


def best(contenders: Sequence[Contender]) -> tuple[Contender | None, str]:
    """Return the build to take, if any runs every model, and the reason."""
    versioned = [(parse_version(each.build.version or ""), each) for each in contenders]
    fit = [(version, each) for version, each in versioned if version and each.is_fit]
    if not fit:
        if any(verdict.findings for each in contenders for verdict in each.engines):
            return None, "no build is sound, has a backend for every model, and starts the engine"
        return None, "no build both is sound and has a backend for every model"
    newest_first = [each for _, each in sorted(fit, key=lambda pair: pair[0], reverse=True)]
    first, *others = sorted(newest_first, key=lambda each: [*each.costs.values()])
    is_called = any(BACKENDS[name].calls_flashinfer for name in _backends(newest_first))
    is_called |= any(each.runs_on == FLASHINFER for each in filter(None, first.cutlass.values()))
    if not (is_called or first.engines):
        return first, "FlashInfer runs none of these models on this GPU, so any sound build will do"
    if not others:
        return first, "it is the only sound build with a backend for every model"
    equals = [each for each in others if each.costs == first.costs]
    reasons = [f"it is the newest of {len(equals) + 1} equally good builds"] * bool(equals)
    for rival in others[len(equals) :][:1]:
        advantage = next(name for name, cost in rival.costs.items() if cost != first.costs[name])
        reasons.append(f"beside the next best, {rival.build.version}, it {advantage}")
    return first, "; ".join(reasons)


def _backends(contenders: Sequence[Contender]) -> set[str]:
    return {plan.backend for each in contenders for plan in each.plans.values() if plan.backend}
