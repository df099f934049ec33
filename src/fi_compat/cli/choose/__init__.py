"""`fi-compat choose`: builds against models, and the build to take."""

import argparse
import re
from collections.abc import Iterator, Sequence
from typing import Any

from packaging.version import Version

from fi_compat import __version__, plan, versions
from fi_compat.cli import builds, cutlass, engines, flags, lineup, sources
from fi_compat.cli.choose import installing, ranking
from fi_compat.cli.choose.ranking import Contender
from fi_compat.cli.document import Facts, Grid, Part, Section, Sentence, by_model
from fi_compat.cli.engines import showing
from fi_compat.cli.lineup import CANNOT_RUN, Lineup
from fi_compat.cli.outcomes import way
from fi_compat.plan import Choice
from fi_compat.spec import gpus
from fi_compat.spec.gpus import Gpu

SCHEMA = 1
_COLUMNS_IN_A_TERMINAL = 3


def add_to(add_parser: flags.AddParser) -> None:
    parser = add_parser(
        "choose",
        help="weigh builds for your models, and recommend one",
        description="Weigh builds for your models, and recommend one. Exits 1 if none runs every "
        "model.",
    )
    parser.add_argument(
        "builds",
        metavar="BUILD",
        nargs="*",
        help=f"{sources.KINDS} (default: the releases that fi_compat is tested on)",
    )
    flags.add_gpu(parser, "b200")
    flags.add_models(parser, "all of those names")
    flags.add_format(parser)
    engines.add_flag(parser)
    flags.add_styles(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    asked = lineup.read(options)
    gpu = gpus.named("b200" if options.gpu is None else options.gpu)
    known = (sources.release(Version(each)) for each in versions.KNOWN)
    found = [*map(sources.load, options.builds)] or known
    judge = engines.judge_of(options, asked)
    contenders = [
        ranking.contender(build, gpu, asked.specs, options.tp, judge(build, gpu)) for build in found
    ]
    advice = _Advice(options, gpu, asked, contenders)
    flags.print_result(options, advice.to_dict(), advice.parts())
    return int(advice.best is None or bool(asked.refused))


class _Advice:
    def __init__(
        self,
        options: argparse.Namespace,
        gpu: Gpu | None,
        asked: Lineup,
        contenders: Sequence[Contender],
    ) -> None:
        self._options, self._gpu, self._asked, self._contenders = options, gpu, asked, contenders
        self.best, self._reason = ranking.best(contenders)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "fi_compat": __version__,
            "gpu": builds.gpu_json(self._gpu),
            "tp": self._options.tp,
            "ep": self._options.ep,
            "recommended": self.best and self.best.build.version,
            "reason": self._reason,
            "install": self.best and installing.to_dict(self.best.build),
            "builds": [
                builds.identity_json(each.build)
                | {"models": [_model_json(each, name) for name in each.plans]}
                | {"engines": [showing.to_dict(verdict) for verdict in each.engines]}
                for each in self._contenders
            ],
            "refused": self._asked.refused_json(),
        }

    def parts(self) -> Iterator[Part]:
        verdict = f"Take {self.best.build.version}" if self.best else "No recommendation"
        but = f" Not judged: {', '.join(self._asked.refused)}." * bool(self._asked.refused)
        yield Sentence(f"{verdict}: {self._reason}.{but}")
        yield Facts([("GPU", builds.gpu_text(self._gpu)), *flags.facts(self._options)])
        yield from self._grids()
        yield from self._engine_grids()
        yield self._asked.refusals()
        plans = [chosen for each in self._contenders for chosen in each.plans.values()]
        slowdowns = dict.fromkeys(str(note) for each in plans for note in each.assessment.warnings)
        yield Section("Marked with !", [*slowdowns])
        yield builds.defect_links("Defects", re.findall(r"[\w-]+", " ".join(slowdowns)))
        yield Section(
            "Problems",
            [f"{_name(each)}: {text}" for each in self._contenders for text in each.build.problems],
        )
        shown = self.best or self._contenders[-1]
        remarks = {
            name: chosen.caveats if chosen.backend else plan.objection_lines(chosen.rejected)
            for name, chosen in shown.plans.items()
        }
        yield by_model(f"On {_name(shown)}", remarks)
        yield cutlass.section(shown.cutlass, f" on {_name(shown)}")
        for of_engine in shown.engines:
            yield from showing.parts(of_engine)
        if self.best:
            yield from installing.parts(self.best.build)

    def _engine_grids(self) -> Iterator[Grid]:
        for verdicts in zip(*(each.engines for each in self._contenders), strict=True):
            rows = [(each.build.version or "", showing.in_brief(each)) for each in verdicts]
            yield Grid([("FlashInfer", f"{verdicts[0].engine.title}, with the plug-in"), *rows])

    def _grids(self) -> Iterator[Grid]:
        """Builds go down the page and models across it, unless there are more models."""
        rows = [["Model", *map(_name, self._contenders)]]
        for name in self._asked.specs:
            rows.append([name, *(_cell(each.plans[name]) for each in self._contenders)])
        rows += [[name, *[CANNOT_RUN] * len(self._contenders)] for name in self._asked.refused]
        if len(rows) <= len(rows[0]):
            rows = [[*column] for column in zip(*rows, strict=True)]
            rows[0][0] = "FlashInfer"
        width = len(rows[0]) if self._options.markdown else _COLUMNS_IN_A_TERMINAL
        for first in range(1, len(rows[0]), width):
            yield Grid([[row[0], *row[first : first + width]] for row in rows])


def _model_json(each: Contender, name: str) -> dict[str, Any]:
    outlook = each.cutlass[name]
    return {"name": name, **each.plans[name].to_dict(), "cutlass": outlook and outlook.to_dict()}


def _name(each: Contender) -> str:
    return each.build.version or each.build.status


def _cell(chosen: Choice) -> str:
    return way(chosen) + " !" * ranking.is_slowed(chosen)
