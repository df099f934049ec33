"""One engine on one build: for each model, what each part does without the plug-in and with it."""

import argparse
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fi_compat import models
from fi_compat.backends.trtllm.direct import forecast
from fi_compat.cli import cutlass
from fi_compat.cli.engines import signatures
from fi_compat.cli.lineup import Lineup
from fi_compat.cli.outcomes import WORDS, way
from fi_compat.cli.readiness import Readiness
from fi_compat.engines import deployment, modes, sglang_limits
from fi_compat.engines.deployment import Deployment
from fi_compat.engines.engine import Engine
from fi_compat.engines.history import NotRecorded
from fi_compat.engines.judging import FLASHINFER, Finding, Judge, Outcome
from fi_compat.errors import FiCompatError
from fi_compat.features import Features
from fi_compat.models import files, nesting
from fi_compat.models.section import Section
from fi_compat.spec import LayerSpec

_MOE, _CUTLASS_MOE, _ITS_OWN = "MoE", "CUTLASS MoE", "the engine's own"
_NO_SOURCE = (
    "the build's source is not at hand; name its wheel or its folder, or give --engine none"
)


class Row(NamedTuple):
    part: str
    without: str
    with_plug_in: str
    outcome: Outcome
    fails_without: bool = False
    works_on: str | None = None
    """The nearest release that needs no plug-in here."""
    is_too_new: bool = False
    reason: str | None = None
    refusal: str | None = None


@dataclasses.dataclass(frozen=True)
class Verdict:
    engine: Engine
    build: Features
    rows: Mapping[str, tuple[Row, ...]]
    """By model. Empty if nothing could be judged."""
    unjudged_because: str | None = None
    obstacles: tuple[str, ...] = ()
    """What in this environment keeps the plug-in from doing its work."""

    @property
    def refusals(self) -> list[str]:
        of_parts = (row.refusal for row in self.all_rows if row.refusal)
        return [*self.obstacles, *dict.fromkeys(of_parts)]

    @property
    def findings(self) -> list[str]:
        """What must keep a command from exiting 0. Silence is no all-clear."""
        if self.unjudged_because == _NO_SOURCE:
            return [f"{self.engine.title} cannot be judged: {_NO_SOURCE}."]
        return self.refusals

    @property
    def fallbacks(self) -> list[str]:
        return [*dict.fromkeys(row.part for row in self.all_rows if row.outcome == "fallback")]

    @property
    def needs_the_plug_in(self) -> bool:
        return any(row.fails_without for row in self.all_rows)

    @property
    def all_rows(self) -> list[Row]:
        return [row for rows in self.rows.values() for row in rows]


Served = Mapping[str, tuple[LayerSpec, Deployment]]


def deployments(options: argparse.Namespace, asked: Lineup) -> Served:
    """By model, but for the GPU. The variables of this process count, as they would in a server."""
    served = {}
    for name, spec in asked.specs.items():
        text, format = asked.given_as[name], spec.format.name
        if models.is_a_name(text):
            architecture, layers = deployment.built_in(name)
        else:
            path = files.locate(text).config
            sections = nesting.sections(Section(files.read_json(path), str(path)))
            listed = sections[0].values.get("architectures")
            architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
            layers = deployment.layers_of(sections[-1].values)
        is_quantised = models.is_a_name(text) or models.for_command_line(text).schemes
        served[name] = spec, Deployment(
            layers,
            format if is_quantised or options.format else "bf16",
            None,
            options.tp * options.ep,
            options.ep > 1,
            os.environ,
            architecture,
            spec.activation,
            spec.has_activation_terms,
        )  # fmt: skip
    return served


def judge(engine: Engine, here: Readiness, served: Served) -> Verdict:
    build, gpu = here.build, here.gpu
    if build.status != "ok":
        return Verdict(engine, build, {}, f"FlashInfer is {build.status}")
    if gpu is None:
        return Verdict(engine, build, {}, "its choices depend on the GPU; --gpu names one")
    if (api := signatures.of(build)) is None:
        return Verdict(engine, build, {}, _NO_SOURCE)
    judging = Judge(engine, api, build)
    try:
        rows = {
            name: tuple(
                _rows(judging, here, spec, dataclasses.replace(d, capability=gpu.capability))
            )
            for name, (spec, d) in served.items()
        }
    except NotRecorded:
        return Verdict(engine, build, {}, _NO_SOURCE)
    verdict = Verdict(engine, build, rows)
    return dataclasses.replace(verdict, obstacles=tuple(_obstacles(verdict)))


def _obstacles(verdict: Verdict) -> Iterator[str]:
    engine = verdict.engine
    try:
        modes.check(os.environ.get("FI_COMPAT_PLUGIN") or "rebind", engine.name, engine.source)
    except FiCompatError as error:
        yield str(error)
    if verdict.needs_the_plug_in and (variable := modes.excluding_variable(engine.name)):
        yield f"{variable} keeps {engine.title} from loading the plug-in. Add fi_compat to it."


def _rows(judging: Judge, here: Readiness, spec: LayerSpec, served: Deployment) -> Iterator[Row]:
    findings, is_lost = judging.findings(served), False
    if judging.engine.name == "sglang":
        is_lost, spec = sglang_limits.is_lost(spec), sglang_limits.as_called(spec)
    if not any(each.decision.part.endswith(_MOE) for each in findings):
        yield Row(_MOE, _ITS_OWN, _ITS_OWN, "fits")
    for finding in findings:
        row = _row(finding, served)
        if row.part == _CUTLASS_MOE and row.outcome in ("fits", "adapted"):
            row = _with_the_outlook(row, here, spec)
        yield _with_the_plan(row, here, spec, is_lost) if row.part == _MOE else row


def _row(finding: Finding, served: Deployment) -> Row:
    part, outcome = finding.decision.part, finding.outcome(served)
    if outcome == "fits":
        return Row(part, FLASHINFER, FLASHINFER, outcome)
    fallback = _ITS_OWN if part == _MOE else finding.decision.fallback or ""
    is_refused = outcome == "refused"
    return Row(
        part,
        finding.failure or ("refused" if is_refused else fallback),
        "refused" if is_refused else fallback,
        outcome,
        bool(finding.failure) or is_refused,
        finding.works_on,
        finding.is_too_new,
        finding.reason,
        finding.refusal(served),
    )


def _with_the_outlook(row: Row, here: Readiness, spec: LayerSpec) -> Row:
    """The plug-in has the call run on our kernels where it can, even if it binds as it is."""
    outlook = cutlass.outlook(here.build, here.gpu, spec, 1, here.drop_in_way[0])
    if outlook is None or outlook.runs_on == cutlass.FLASHINFER:
        return row
    if outlook.runs_on == cutlass.REFUSED:
        return row._replace(
            with_plug_in="refused", outcome="refused", refusal=" ".join(outlook.lines())
        )
    return row._replace(with_plug_in=outlook.runs_on, outcome="adapted")


def _with_the_plan(row: Row, here: Readiness, spec: LayerSpec, loses_limit: bool) -> Row:
    """A call that binds may still be refused or wrong, and with the plug-in the planner decides."""
    if row.outcome == "fits":
        outcome = "wrong" if loses_limit else forecast(here.build, here.gpu, spec).outcome
        fails = outcome in ("raises", "wrong")
        row = row._replace(without=WORDS[outcome] if fails else FLASHINFER, fails_without=fails)
    chosen = here.drop_in_plan(spec)
    if chosen is None or row.refusal:
        return row
    if chosen.backend is None:
        refusal = "No backend runs this model's experts through the drop-in functions."
        return row._replace(with_plug_in="refused", outcome="refused", refusal=refusal)
    return row._replace(with_plug_in=way(chosen), outcome="adapted")
