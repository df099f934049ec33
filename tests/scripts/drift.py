"""Fails, with a diff, when a FlashInfer build has something that fi_compat does not know.

python -m tests.scripts.drift [BUILD]   the newest release, or any side of `fi-compat diff`
python -m tests.scripts.drift --all     every release, against the one before it and its record
"""

import argparse
import os
import sys

from packaging.version import Version

from fi_compat import FiCompatError, features, models, plan, versions
from fi_compat.cli import document, sources
from fi_compat.cli.diff import changes
from fi_compat.cli.diff.comparison import Comparison
from fi_compat.cli.document import Section, Sentence
from fi_compat.cli.lineup import Lineup
from fi_compat.probing.markers import MARKERS
from fi_compat.spec import gpus
from tests.rig.releases import downloaded
from tests.scripts import record_releases

B200 = gpus.named("b200")


def gaps(build):
    """Yield what the probe cannot make out in a build."""
    yield from build.problems
    if build.artifact is None:
        yield "the name of its GEMM binaries is not found"
    yield from (f"marker {name} has no answer" for name in MARKERS if name not in build.markers)
    for name, spec in models.MODELS.items():
        if build.status == "ok" and not plan.choose(build, B200, spec, "trtllm").backend:
            yield f"{name} cannot run on FlashInfer's kernels"


def against(known, build):
    """Return whether `build` has drifted from `known`, and the account of it."""
    comparison = Comparison(known, build, B200, Lineup(models.MODELS, {}))
    flipped = [
        f"marker {name} turns {value}"
        for name, value in build.markers.items()
        if known.markers.get(name, value) != value
    ]
    unknown = [*gaps(build), *flipped]
    drifted = bool(unknown or comparison.changes.sections() or comparison.worse)
    verdict = "No drift."
    if drifted:
        verdict = 'FlashInfer has drifted. Follow "Adding a release" in docs/rig.md.'
    return drifted, [*comparison.parts(), Section("The probe", unknown), Sentence(verdict)]


def every_release():
    published = record_releases.published("--pre")
    unknown, parts, previous = [], [], None
    for version in published:
        with downloaded(f"flashinfer-python=={version}", "--ignore-requires-python") as archive:
            build = features.probe(archive)
            if not Version(version).is_prerelease and record_releases.stale_fields(
                version, archive
            ):
                unknown.append(f"{version}: {record_releases.STALE}")
        unknown += [f"{version}: {gap}" for gap in gaps(build)]
        unknown += [f"{version} calls itself {build.version}"] * (build.version != version)
        defects = changes.between(previous or build, build).defects
        signed = [*(f"+{name}" for name in defects.introduced), *(f"-{n}" for n in defects.fixed)]
        parts += [f"{version}: {' '.join(signed)}"] * bool(signed)
        previous = build
    return bool(unknown or not published), [
        Section("Defects that come and go", parts),
        Section("The probe", unknown),
        Sentence(f"{len(published)} releases probed, {len(unknown)} gaps."),
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("build", nargs="?", default="latest")
    parser.add_argument("--known", default=str(versions.NEWEST))
    parser.add_argument("--all", action="store_true")
    options = parser.parse_args(arguments)
    try:
        if options.all:
            drifted, parts = every_release()
        else:
            drifted, parts = against(sources.load(options.known), sources.load(options.build))
    except FiCompatError as error:
        parser.exit(2, f"{error}\n")
    print(document.as_text(parts))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            print(document.as_markdown(parts), file=file)
    return int(drifted)


if __name__ == "__main__":
    sys.exit(main())
