"""The choice of backend and routing: a pure function of the build, the GPU and the layer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fi_compat.backends import registry
from fi_compat.backends.base import Assessment, Backend, ids
from fi_compat.backends.registry import BACKENDS
from fi_compat.errors import KnownDefectError, UnsupportedError, unknown_name
from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import SwiGLU
from fi_compat.spec.gpus import Gpu
from fi_compat.versions.cutlass import call as cutlass

ROUTINGS = ("native", "external")
Candidate = tuple[str, str]
"""A backend's name, and who routes."""


@dataclass(frozen=True)
class Rejection:
    backend: str
    routing: str
    objections: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """What was chosen for a layer, and why. Each workaround and caveat reads `id: explanation`."""

    backend: str | None
    """None when nothing can run the layer."""
    routing: str | None
    workarounds: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    rejected: tuple[Rejection, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as it appears in `fi-compat report --json`."""
        return {
            "backend": self.backend,
            "routing": self.routing,
            "workarounds": list(self.workarounds),
            "caveats": list(self.caveats),
            "rejected": [vars(each) | {"objections": [*each.objections]} for each in self.rejected],
        }

    def __str__(self) -> str:
        lines = [f"{self.backend}, {self.routing} routing" if self.backend else "no backend"]
        lines += [f"  workaround {text}" for text in self.workarounds]
        lines += [f"  caveat {text}" for text in self.caveats]
        return "\n".join(lines + [f"  not {line}" for line in objection_lines(self.rejected)])


@dataclass(frozen=True)
class Choice(Plan):
    """A plan with the records behind its sentences. Users get only the `Plan`."""

    assessment: Assessment = field(default_factory=Assessment, repr=False)
    wrong_if_direct: bool = field(default=False, repr=False)
    """A candidate was rejected for a defect that gives a direct call a wrong result."""
    routing_is_named: bool = field(default=False, repr=False)

    def as_plan(self) -> Plan:
        return Plan(self.backend, self.routing, self.workarounds, self.caveats, self.rejected)


def objection_lines(rejected: tuple[Rejection, ...]) -> list[str]:
    """One line per objection. One that holds for both of a backend's routings is given once."""
    lines = []
    for each in rejected:
        siblings = [other for other in rejected if other.backend == each.backend]
        for text in each.objections:
            shared = all(text in other.objections for other in siblings)
            alone = shared and len(siblings) == len(BACKENDS[each.backend].routings)
            name = each.backend if alone else f"{each.backend} ({each.routing} routing)"
            lines.append(f"{name}: {text}")
    return list(dict.fromkeys(lines))


def choose(
    features: Features,
    gpu: Gpu | None,
    spec: LayerSpec,
    backend: str = "auto",
    routing: str = "auto",
    failed: Mapping[Candidate, str] | None = None,
) -> Choice:
    """Take the first candidate without objections. `failed` adds those found by trying one."""
    rejected: list[Rejection] = []
    wrong_if_direct = bool(failed)
    for each, who in _candidates(backend, routing):
        found = each.assess(features, gpu, spec, who)
        if routing == who and found.if_named is not None:
            found = found.if_named
        objections = [*_unlisted(each, spec), *found.objections]
        if each.is_reference and gpu is not None and backend == "auto":
            objections.append("too slow to be chosen for a GPU unless it is asked for by name")
        if failed and (each.name, who) in failed:
            objections.append(failed[each.name, who])
        if routing not in ("auto", who):
            able = _listing(
                [other.name for other in BACKENDS.values() if routing in other.routings]
            )
            objections.append(f'only {able} has a routing of its own; drop routing="{routing}"')
        if not objections:
            workarounds, caveats = (tuple(map(str, n)) for n in (found.workarounds, found.caveats))
            return Choice(
                each.name, who, workarounds, caveats, tuple(rejected), found,
                routing_is_named=routing == who,
            )  # fmt: skip
        rejected.append(Rejection(each.name, who, tuple(objections)))
        wrong_if_direct |= found.wrong_if_direct
    return Choice(None, None, rejected=tuple(rejected), wrong_if_direct=wrong_if_direct)


def why_passed_on(call: cutlass.Call, backend: str) -> str | None:
    """Why a call to `cutlass_fused_moe` is FlashInfer's to run. None if `choose` is to be asked."""
    if call.kind.format is None:
        return f"we run no {call.kind.title} weights in this function's layouts"
    if all(each.calls_flashinfer for each in registry.allowed(backend)):
        return f"the {backend} backend is named, which stands for FlashInfer's kernels"
    if backend == "auto" and call.gpu is not None and not call.is_on_hopper:
        return f"our kernels are not known to be as fast on {call.gpu.architecture}"
    return None


def refusal(
    choice: Choice,
    features: Features,
    gpu: Gpu | None,
    spec: LayerSpec,
    failed: Mapping[Candidate, str] | None = None,
) -> UnsupportedError:
    """Explain a plan that has no backend."""
    tried = {each.backend for each in choice.rejected}
    subject = "No backend can" if len(tried) > 1 else f"The {tried.pop()} backend cannot"
    build = (
        f"FlashInfer {features.version}" if features.version else f"FlashInfer {features.status}"
    )
    lines = [
        f"{subject} run this {spec.format.title} layer ({spec.num_experts} experts, "
        f"top-{spec.routing.top_k}) on {gpu.name if gpu else 'a CPU'} with {build}.",
        *(f"  {line}" for line in objection_lines(choice.rejected)),
    ]
    for other, who in _candidates("auto", "auto"):
        if choose(features, gpu, spec, other.name, who, failed).backend:
            slow = " (slowly)" if other.is_reference else ""
            lines.append(f'backend="{other.name}", routing="{who}" can run it{slow}.')
            break
    return (KnownDefectError if choice.wrong_if_direct else UnsupportedError)("\n".join(lines))


def summary(choice: Choice, features: Features, spec: LayerSpec) -> str:
    """One line for a log: the layer, and what it got."""
    assert choice.backend is not None
    share = f" ({spec.local_experts} here)" * (spec.local_experts < spec.num_experts)
    share += " by an expert map" * spec.mapped
    source = "pre-routed" if spec.routing.score == "custom" else spec.routing.score
    unusual = [spec.activation.__name__] * (spec.activation is not SwiGLU)
    unusual += sorted(spec.terms | spec.options)
    options = f", with {', '.join(unusual)}" * bool(unusual)
    build = f" (FlashInfer {features.version})" * BACKENDS[choice.backend].calls_flashinfer
    workarounds, caveats = (
        ", ".join(ids(notes)) or "none"
        for notes in (choice.assessment.workarounds, choice.assessment.caveats)
    )
    return (
        f"{spec.format.title} layer of {spec.num_experts} experts{share}, {source} "
        f"top-{spec.routing.top_k}, {spec.hidden} x {spec.intermediate}{options}: "
        f"backend {choice.backend}{build}, {choice.routing} routing; "
        f"workarounds: {workarounds}; caveats: {caveats}"
    )


def _candidates(backend: str, routing: str) -> list[tuple[Backend, str]]:
    """A backend that lacks the routing asked for stays on the list, to be rejected for that."""
    backends = registry.allowed(backend)
    if routing not in ("auto", *ROUTINGS):
        raise unknown_name("routing", routing, ("auto", *ROUTINGS))
    return [
        (each, who)
        for each in backends
        for who in ((routing,) if routing in each.routings else each.routings)
    ]


def _unlisted(backend: Backend, spec: LayerSpec) -> Iterator[str]:
    if not backend.takes_options:
        yield from (f"{option} needs FlashInfer's own kernel" for option in sorted(spec.options))
    if spec.format not in backend.formats:
        known = _listing([each.title for each in backend.formats])
        yield f"has no {spec.format.title} kernel; it runs {known}"
    if spec.activation not in backend.activations:
        known = _listing([each.__name__ for each in backend.activations])
        yield f"has no {spec.activation.__name__} activation; it runs {known}"
    if spec.hints.batch_invariant and not backend.can_be_batch_invariant:
        able = _listing([each.name for each in BACKENDS.values() if each.can_be_batch_invariant])
        yield (
            "chooses its GEMMs by the batch, so it cannot promise batch_invariant=True; drop that, "
            f"or use {able}"
        )


def _listing(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
