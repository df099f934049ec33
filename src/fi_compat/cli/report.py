"""`fi-compat report`: the build, the GPU, and each model's plan."""

import argparse
from collections.abc import Iterator
from typing import Any

from fi_compat import __version__, plan
from fi_compat.backends.base import ids
from fi_compat.cli import builds, cutlass, engines, flags, lineup, sources
from fi_compat.cli.document import Facts, Folded, Grid, Part, Section, by_model
from fi_compat.cli.engines import showing
from fi_compat.cli.lineup import CANNOT_RUN, Lineup
from fi_compat.cli.outcomes import way
from fi_compat.cli.readiness import Readiness
from fi_compat.cli.sources.saved import SCHEMA
from fi_compat.features import Features
from fi_compat.spec import gpus
from fi_compat.spec.gpus import Gpu


def add_to(add_parser: flags.AddParser) -> None:
    parser = add_parser(
        "report",
        help="show the build, the GPU and each model's plan",
        description="Show the build, the GPU and each model's plan. Exits 1 if the installation "
        "has a problem, a model has no backend, or the engine would not start.",
    )
    flags.add_build(parser)
    engines.add_flag(parser)
    flags.add_gpu(parser, "this machine's")
    flags.add_models(parser, "all of those names")
    flags.add_format(parser)
    flags.add_styles(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    asked = lineup.read(options)
    gpu = gpus.current() if options.gpu is None else gpus.named(options.gpu)
    report = _Report(options, sources.load(options.flashinfer), gpu, asked)
    flags.print_result(options, report.to_dict(), report.parts())
    return int(report.has_finding)


class _Report:
    def __init__(
        self, options: argparse.Namespace, build: Features, gpu: Gpu | None, asked: Lineup
    ) -> None:
        self._options, self._build, self._gpu, self._asked = options, build, gpu, asked
        here = Readiness(build, gpu)
        self._plans = {name: here.plan(spec) for name, spec in asked.specs.items()}
        self._drop_in = {name: here.drop_in_plan(spec) for name, spec in asked.specs.items()}
        backend = here.drop_in_way[0]
        self._cutlass = {
            name: cutlass.outlook(build, here.gpu, spec, options.tp, backend)
            for name, spec in asked.specs.items()
        }
        self._verdicts = engines.judge_of(options, asked)(build, gpu)
        self._problems, self._remarks = here.problems, [*asked.remarks, *here.remarks]
        plans = filter(None, (*self._plans.values(), *self._drop_in.values()))
        all_run = not asked.refused and all(each.backend for each in plans)
        all_run &= not any(each.findings for each in self._verdicts)
        self.has_finding = bool(self._problems or asked.faults) or not all_run

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "fi_compat": __version__,
            "flashinfer": builds.build_json(self._build),
            "gpu": builds.gpu_json(self._gpu),
            "tp": self._options.tp,
            "ep": self._options.ep,
            "problems": self._problems,
            "checkpoint_problems": self._asked.faults,
            "models": [
                {
                    "name": name,
                    "format": spec.format.name,
                    "local_experts": spec.local_experts,
                    "intermediate": spec.intermediate,
                    **self._plans[name].to_dict(),
                    "drop_in": (other := self._drop_in[name]) and other.to_dict(),
                    "cutlass": (outlook := self._cutlass[name]) and outlook.to_dict(),
                }
                for name, spec in self._asked.specs.items()
            ],
            "engines": [showing.to_dict(each) for each in self._verdicts],
            "refused": self._asked.refused_json(),
        }

    def parts(self) -> Iterator[Part]:
        build, plans = self._build, self._plans
        where = f" at {build.location}" if build.location else ""
        yield Facts(
            [
                ("FlashInfer", builds.build_text(build) + where),
                *builds.companion_facts(build),
                ("GPU", builds.gpu_text(self._gpu)),
                *flags.facts(self._options),
                *(("Problem", problem) for problem in (*self._problems, *self._asked.faults)),
                *(("Note", remark) for remark in self._remarks),
            ]
        )
        yield self._grid()
        yield self._asked.refusals()
        yield Section("Through the drop-in functions, which engines call", [*self._differences()])
        yield cutlass.section(self._cutlass)
        for verdict in self._verdicts:
            yield from showing.parts(verdict)
        caveats = (name for each in plans.values() for name in ids(each.assessment.caveats))
        yield builds.defect_links("Defects that stay", caveats)
        objections = {name: plan.objection_lines(each.rejected) for name, each in plans.items()}
        details = (
            by_model("Workarounds", {name: each.workarounds for name, each in plans.items()}),
            by_model("Caveats", {name: each.caveats for name, each in plans.items()}),
            by_model("Objections", objections),
        )
        yield Folded("Workarounds, caveats and objections", details)

    def _differences(self) -> Iterator[str]:
        for name, other in self._drop_in.items():
            if other is not None and way(other) != way(self._plans[name]):
                known = plan.objection_lines(self._plans[name].rejected)
                new = [line for line in plan.objection_lines(other.rejected) if line not in known]
                yield "; not ".join([f"{name}: {way(other)}", *new])

    def _grid(self) -> Grid:
        is_split = self._options.tp * self._options.ep > 1
        rows = [("Model", *["Experts x width"] * is_split, "Backend", "Routing", "Workarounds")]
        for name, each in self._plans.items():
            spec = self._asked.specs[name]
            share = [f"{spec.local_experts} x {spec.intermediate}"] * is_split
            names = ", ".join(ids(each.assessment.workarounds))
            rows.append((name, *share, each.backend or "none", each.routing or "-", names or "-"))
        rows += [(name, *"-" * is_split, CANNOT_RUN, "-", "-") for name in self._asked.refused]
        return Grid(rows)
