"""`fi-compat diff`: what changes between two builds, and what that does to each model."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from fi_compat import __version__
from fi_compat.backends.base import ids
from fi_compat.cli import builds, document, flags, sources
from fi_compat.cli.diff import changes, impact
from fi_compat.cli.diff.impact import Impact, way
from fi_compat.cli.document import Facts, Grid, Part, Sentence, by_model
from fi_compat.cli.text import show
from fi_compat.features import Features
from fi_compat.spec import LayerSpec, gpus
from fi_compat.spec.gpus import Gpu

SCHEMA = 1


def add_to(add_parser: flags.AddParser) -> None:
    parser = add_parser(
        "diff",
        help="compare two builds without installing either",
        description="Compare two builds without installing either. Exits 1 if a model that "
        "--model names gets worse: a slower backend or routing, more calls, or a new caveat.",
    )
    parser.add_argument("old", metavar="OLD", help=sources.KINDS)
    parser.add_argument("new", metavar="NEW", help="the same")
    flags.add_gpu(parser, "b200")
    flags.add_models(parser, "show all of those names, and exit 0")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--markdown", action="store_true", help="print Markdown for a pull request")
    style.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    specs = flags.shares(options, flags.layers(options))
    gpu = gpus.named("b200" if options.gpu is None else options.gpu)
    found = Comparison(sources.load(options.old), sources.load(options.new), gpu, specs)
    if options.json:
        show(json.dumps(found.to_dict() | {"tp": options.tp, "ep": options.ep}, indent=2))
    else:
        lay_out = document.as_markdown if options.markdown else document.as_text
        show(lay_out(found.parts(*flags.ranks_facts(options))))
    return int(bool(options.model and found.worse))


class Comparison:
    def __init__(
        self, old: Features, new: Features, gpu: Gpu | None, specs: Mapping[str, LayerSpec]
    ) -> None:
        self._old, self._new, self._gpu = old, new, gpu
        self.changes = changes.between(old, new)
        self._impacts = {name: impact.assess(old, new, gpu, spec) for name, spec in specs.items()}
        self.worse = [name for name, each in self._impacts.items() if each.worse]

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
                    "old": each.old.to_dict(),
                    "new": each.new.to_dict(),
                }
                for name, each in self._impacts.items()
            ],
        }

    def parts(self, *facts: tuple[str, str]) -> Iterator[Part]:
        sides, impacts = {"Old": self._old, "New": self._new}, self._impacts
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
        rows = [
            (name, way(each.old), way(each.new), each.verdict) for name, each in impacts.items()
        ]
        yield Grid([("Model", "Old", "New", "Verdict"), *rows])
        yield by_model("Worse", {name: each.worse for name, each in impacts.items()})
        yield by_model("Better", {name: each.better for name, each in impacts.items()})
        yield by_model("Plans", {name: _details(each) for name, each in impacts.items()})
        sections = self.changes.sections()
        yield from sections
        if not sections:
            yield Sentence("The builds show the same arguments, enums, limits and known defects.")
        yield Sentence(f"Worse: {', '.join(self.worse)}." if self.worse else "No model gets worse.")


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
