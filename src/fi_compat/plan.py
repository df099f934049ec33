"""The choice of backend and routing: a pure function of the build, the GPU and the layer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fi_compat.errors import KnownDefectError, UnsupportedError, unknown_name
from fi_compat.features import Features
from fi_compat.gpus import Gpu
from fi_compat.spec import Format, LayerSpec
from fi_compat.verdict import Verdict
from fi_compat.versions.assess import assess, is_wrong_if_direct
from fi_compat.versions.route import Recipe

BACKENDS = ("trtllm", "triton", "reference")
ROUTINGS = ("native", "external")
Candidate = tuple[str, str]
"""A backend and who routes."""

_BY_PREFERENCE: tuple[Candidate, ...] = (
    ("trtllm", "native"),
    ("trtllm", "external"),
    ("triton", "external"),
    ("reference", "external"),
)
_NAMES: dict[Format, str] = {
    "block": "block FP8",
    "per-tensor": "per-tensor FP8",
    "per-channel": "per-channel FP8",
    "mxfp8": "MXFP8",
    "nvfp4": "NVFP4",
}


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
    _warnings: tuple[str, ...] = field(default=(), repr=False)
    _recipe: Recipe | None = field(default=None, repr=False)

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


def objection_lines(rejected: tuple[Rejection, ...]) -> list[str]:
    """One line per objection. One that holds for both of a backend's routings is given once."""
    lines = []
    for each in rejected:
        siblings = [other for other in rejected if other.backend == each.backend]
        for text in each.objections:
            shared = all(text in other.objections for other in siblings)
            alone = shared and (len(siblings) > 1 or each.backend != "trtllm")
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
) -> Plan:
    """Take the first candidate without objections. `failed` adds those found by trying one."""
    rejected: list[Rejection] = []
    for candidate in _candidates(backend, routing):
        verdict = _judge(features, gpu, spec, candidate, named=backend != "auto")
        objections = verdict.objections
        if failed and candidate in failed:
            objections += (failed[candidate],)
        if routing not in ("auto", candidate[1]):
            objections += (f'only trtllm has a routing of its own; drop routing="{routing}"',)
        if not objections:
            return Plan(
                *candidate,
                verdict.workarounds,
                verdict.caveats,
                tuple(rejected),
                verdict.warnings,
                verdict.details,
            )
        rejected.append(Rejection(*candidate, objections))
    return Plan(None, None, rejected=tuple(rejected))


def refusal(
    plan: Plan, features: Features, gpu: Gpu | None, spec: LayerSpec, tried_one: bool = False
) -> UnsupportedError:
    """Explain a plan that has no backend. `tried_one`: a backend was tried, and failed."""
    tried = {each.backend for each in plan.rejected}
    subject = "No backend can" if len(tried) > 1 else f"The {tried.pop()} backend cannot"
    build = (
        f"FlashInfer {features.version}" if features.version else f"FlashInfer {features.status}"
    )
    lines = [
        f"{subject} run this {_NAMES[spec.format]} layer ({spec.num_experts} experts, "
        f"top-{spec.routing.top_k}) on {gpu.name if gpu else 'a CPU'} with {build}.",
        *(f"  {line}" for line in objection_lines(plan.rejected)),
    ]
    failing = {
        (each.backend, each.routing) for each in plan.rejected if each.backend != "reference"
    }
    for other in _BY_PREFERENCE:
        if other not in failing and choose(features, gpu, spec, *other).backend:
            slow = " (slowly)" if other[0] == "reference" else ""
            lines.append(f'backend="{other[0]}", routing="{other[1]}" can run it{slow}.')
            break
    kind = KnownDefectError if tried_one or is_wrong_if_direct(features, spec) else UnsupportedError
    return kind("\n".join(lines))


def summary(plan: Plan, features: Features, spec: LayerSpec) -> str:
    """One line for a log: the layer, and what it got."""

    def ids(notes: tuple[str, ...]) -> str:
        return ", ".join(note.partition(":")[0] for note in notes) or "none"

    share = f" ({spec.local_experts} here)" * (spec.local_experts < spec.num_experts)
    source = "pre-routed" if spec.routing.score == "custom" else spec.routing.score
    options = f", with {', '.join(sorted(spec.options))}" * bool(spec.options)
    build = f" (FlashInfer {features.version})" * (plan.backend == "trtllm")
    return (
        f"{_NAMES[spec.format]} layer of {spec.num_experts} experts{share}, {source} "
        f"top-{spec.routing.top_k}, {spec.hidden} x {spec.intermediate}{options}: "
        f"backend {plan.backend}{build}, {plan.routing} routing; "
        f"workarounds: {ids(plan.workarounds)}; caveats: {ids(plan.caveats)}"
    )


def _candidates(backend: str, routing: str) -> list[Candidate]:
    if backend not in ("auto", *BACKENDS):
        raise unknown_name("backend", backend, ("auto", *BACKENDS))
    if routing not in ("auto", *ROUTINGS):
        raise unknown_name("routing", routing, ("auto", *ROUTINGS))
    return [
        (name, who)
        for name, who in _BY_PREFERENCE
        if backend in ("auto", name) and (name != "trtllm" or routing in ("auto", who))
    ]


def _judge(
    features: Features, gpu: Gpu | None, spec: LayerSpec, candidate: Candidate, named: bool
) -> Verdict[Recipe]:
    backend, routing = candidate
    if backend == "trtllm":
        return assess(features, gpu, spec, native=routing == "native")
    objections = [f"{option} needs FlashInfer's own kernel" for option in sorted(spec.options)]
    unused = "activations get dynamic scales, one per 128 values"
    if backend == "triton":
        objections += _triton_objections(gpu, spec)
    else:
        unused = "activations are not quantised"
        if gpu is not None and not named:
            objections.append("too slow to be chosen for a GPU unless it is asked for by name")
    caveats = (f"static-scales-unused: {unused}",) if spec.static_scales else ()
    return Verdict(tuple(objections), caveats=caveats)


def _triton_objections(gpu: Gpu | None, spec: LayerSpec) -> Iterator[str]:
    if spec.format in ("mxfp8", "nvfp4"):
        yield f"has no {_NAMES[spec.format]} kernel; it runs block, per-tensor and per-channel FP8"
    if gpu is None or gpu.capability < (8, 9):
        here = f"{gpu.name} is {gpu.architecture}" if gpu else "this is a CPU"
        yield f"needs FP8 tensor cores, sm_89 or later; {here}"
    elif not gpu.triton:
        yield "Triton is not installed, or is older than 3.4; it comes with PyTorch 2.8 and later"
    for name, size in (("hidden", spec.hidden), ("intermediate", spec.intermediate)):
        if size % 16:
            yield f"the {name} size must be a multiple of 16, not {size}"
