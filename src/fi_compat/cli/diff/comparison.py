"""Two builds side by side: each model's verdict, and the account of it."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fi_compat import __version__
from fi_compat.backends.base import ids
from fi_compat.cli import builds
from fi_compat.cli.diff import changes, direct, impact
from fi_compat.cli.diff.direct import DirectImpact
from fi_compat.cli.diff.impact import Impact
from fi_compat.cli.document import Facts, Folded, Grid, Links, Part, Section, Sentence, by_model
from fi_compat.cli.engines import Verdict, showing
from fi_compat.cli.engines import changes as engine_changes
from fi_compat.cli.lineup import CANNOT_RUN, Lineup
from fi_compat.cli.outcomes import WORDS, way
from fi_compat.features import Features
from fi_compat.probing.identity import parse_version
from fi_compat.spec.gpus import Gpu
from fi_compat.versions.defect import UPSTREAM

SCHEMA = 1
_MOST_REASONS_IN_BRIEF = 5


class Comparison:
    def __init__(
        self,
        old: Features,
        new: Features,
        gpu: Gpu | None,
        asked: Lineup,
        is_direct: bool = False,
        engines: Sequence[tuple[Verdict, Verdict]] = (),
        tp: int = 1,
    ) -> None:
        """`is_direct`: judge for code that calls FlashInfer itself."""
        self._old, self._new, self._gpu, self._asked = old, new, gpu, asked
        self.changes = changes.between(old, new)
        specs = asked.specs.items()
        self._impacts = {name: impact.assess(old, new, gpu, spec) for name, spec in specs}
        self._direct = {
            name: direct.assess(old, new, self.changes, gpu, spec, tp)
            for name, spec in specs
            if is_direct
        }
        self._engines = engines
        of_moe: Mapping[str, Impact | DirectImpact] = self._direct or self._impacts
        self._judged = {
            name: dataclasses.replace(
                each,
                worse=(*each.worse, *engine_changes.worse(engines, name, is_direct)),
                better=(*each.better, *engine_changes.better(engines, name, is_direct)),
            )
            for name, each in of_moe.items()
        }
        self.worse = [name for name, each in self._judged.items() if each.worse]

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "fi_compat": __version__,
            "old": builds.identity_json(self._old),
            "new": builds.identity_json(self._new),
            "gpu": builds.gpu_json(self._gpu),
            **dataclasses.asdict(self.changes),
            "models": [
                {
                    "name": name,
                    "verdict": each.verdict,
                    "worse": each.worse,
                    "better": each.better,
                    "old": self._impacts[name].old.to_dict(),
                    "new": self._impacts[name].new.to_dict(),
                    "direct": self._direct[name].to_dict() if self._direct else None,
                }
                for name, each in self._judged.items()
            ],
            "engines": [
                {"old": showing.to_dict(old), "new": showing.to_dict(new)}
                for old, new in self._engines
            ],
            "refused": self._asked.refused_json(),
        }

    def parts(self, *facts: tuple[str, str]) -> list[Part]:
        """For a terminal, where the last line is the one in view."""
        return [*self._overview(facts), *self._account(), self._verdict()]

    def brief_parts(self, *facts: tuple[str, str]) -> Iterator[Part]:
        """For a pull request: the verdict first, and all that is long folded away."""
        yield self._verdict()
        yield from self._overview(facts)
        worse = {name: each.worse for name, each in self._judged.items()}
        better = {name: each.better for name, each in self._judged.items()}
        for title, reasons in (("Worse", worse), ("Better", better)):
            yield by_model(title, {name: _briefly(each) for name, each in reasons.items()})
        said = " ".join(text for each in (*worse.values(), *better.values()) for text in each)
        yield builds.defect_links("Defects", re.findall(r"[\w-]+", said))
        yield self._upstream()
        yield Folded("Reasons in full, and all that changes", self._account())

    def _verdict(self) -> Sentence:
        whose = " for direct calls" * bool(self._direct)
        verdict = f"No model gets worse{whose}."
        if self.worse:
            verdict = f"Worse{whose}: {', '.join(self.worse)}."
        if self._asked.refused:
            verdict += f" Not judged: {', '.join(self._asked.refused)}."
        return Sentence(verdict)

    def _overview(self, facts: Sequence[tuple[str, str]]) -> Iterator[Part]:
        sides = {"Old": self._old, "New": self._new}
        yield Facts(
            [
                *((label, builds.build_text(build)) for label, build in sides.items()),
                ("GPU", builds.gpu_text(self._gpu)),
                *facts,
                *(
                    ("Problem", f"{side}: {text}")
                    for side in sides
                    for text in sides[side].problems
                ),
            ]
        )
        rows = [(name, *_ways(each), each.verdict) for name, each in self._judged.items()]
        rows += [(name, "-", "-", CANNOT_RUN) for name in self._asked.refused]
        yield Grid([("Model", "Old", "New", "Verdict"), *rows])
        yield self._asked.refusals()
        yield Section(
            "Engines", [showing.headline(each) for pair in self._engines for each in pair]
        )

    def _account(self) -> list[Part]:
        judged, plans = self._judged.items(), {} if self._direct else self._impacts
        same = Sentence("The builds show the same arguments, enums, limits and known defects.")
        changed: Sequence[Part] = self.changes.sections()
        return [
            by_model("Worse", {name: each.worse for name, each in judged}),
            by_model("Better", {name: each.better for name, each in judged}),
            by_model("Plans", {name: _details(each) for name, each in plans.items()}),
            *(changed or [same]),
            *(part for _, new in self._engines for part in showing.parts(new)),
        ]

    def _upstream(self) -> Links:
        sides = self._old, self._new
        old, new = (parse_version(each.version or "") for each in sides)
        if not (old and new) or any(each.kind not in ("release", "post") for each in sides):
            return Links("Upstream", {})
        first, last = sorted((old, new))
        return Links("Upstream", {"all commits": f"{UPSTREAM}/compare/v{first}...v{last}"})


def _ways(each: Impact | DirectImpact) -> tuple[str, str]:
    if isinstance(each, Impact):
        return way(each.old), way(each.new)
    return WORDS[each.old.outcome], WORDS[each.new.outcome] + ", once edited" * bool(each.edits)


def _briefly(reasons: Sequence[str]) -> list[str]:
    """Each up to where its explanation starts."""
    brief = [re.split(", because: |: ", text)[0] for text in reasons[:_MOST_REASONS_IN_BRIEF]]
    others = len(reasons) - len(brief)
    return brief + [f"and {others} more"] * bool(others)


def _details(each: Impact) -> Iterator[str]:
    """The workarounds and caveats that come and go, beyond those that decide the verdict."""
    said = " ".join(each.worse + each.better)
    before, after = each.old.assessment, each.new.assessment
    old, new = ids(before.caveats), ids(after.caveats)
    for note in after.caveats:
        if note.id not in old and str(note) not in said:
            yield f"new caveat {note}"
    if gone := [name for name in old if name not in new and name not in said]:
        yield f"caveats that go: {', '.join(gone)}"
    old, new = ids(before.workarounds), ids(after.workarounds)
    if needed := [name for name in new if name not in old]:
        yield f"new workarounds: {', '.join(needed)}"
    if dropped := [name for name in old if name not in new]:
        yield f"workarounds no longer needed: {', '.join(dropped)}"
