"""`fi-compat report`: the build, the GPU, and each model's plan."""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fi_compat import __version__, gpus, models, plan, versions
from fi_compat.cli.text import paragraph, table
from fi_compat.features import Features, probe
from fi_compat.gpus import Gpu
from fi_compat.plan import Plan
from fi_compat.versions.defects import DEFECTS
from fi_compat.versions.eras import era_of, reads_logits_as_known

SCHEMA = 1


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "report",
        help="show the build, the GPU and each model's plan",
        description="Show the build, the GPU and each model's plan. Exits 1 if the installation "
        "has a problem or a model has no backend.",
    )
    parser.add_argument(
        "--flashinfer",
        metavar="PATH",
        help="a package folder, checkout, wheel or sdist (default: the installed build)",
    )
    parser.add_argument(
        "--gpu", metavar="NAME", help="such as b200, h100, sm_103 or cpu (default: this machine's)"
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        action="extend",
        nargs="+",
        help=f"one or more of {', '.join(models.MODELS)} (default: all)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    specs = {name.lower(): models.named(name) for name in options.model or models.MODELS}
    build = probe(options.flashinfer)
    gpu = gpus.current() if options.gpu is None else gpus.named(options.gpu)
    plans = {name: plan.choose(build, gpu, spec) for name, spec in specs.items()}
    if options.json:
        print(json.dumps(as_json(build, gpu, plans), indent=2))
    else:
        print("\n".join(as_text(build, gpu, plans)))
    return int(bool(build.problems) or any(each.backend is None for each in plans.values()))


def as_json(build: Features, gpu: Gpu | None, plans: Mapping[str, Plan]) -> dict[str, Any]:
    known = reads_logits_as_known(build)
    described = build.to_dict()
    return {
        "schema": SCHEMA,
        "fi_compat": __version__,
        "flashinfer": {name: value for name, value in described.items() if name != "problems"}
        | {
            "era": era_of(build).name if known else None,
            "newer_than_known": versions.is_newer(build),
            "defects": [name for name, defect in DEFECTS.items() if defect.present_in(build)],
        },
        "gpu": gpu and {"name": gpu.name, "architecture": gpu.architecture},
        "problems": described["problems"],
        "models": [
            {"name": name, "format": models.named(name).format, **each.to_dict()}
            for name, each in plans.items()
        ],
    }


def as_text(build: Features, gpu: Gpu | None, plans: Mapping[str, Plan]) -> Iterator[str]:
    if build.status == "missing":
        yield "FlashInfer  not installed"
    else:
        remarks = [build.kind, build.commit and build.commit[:9]]
        remarks += ["broken"] * (build.status == "broken")
        remarks += [f"newer than {versions.NEWEST}, the newest known"] * versions.is_newer(build)
        version, about = build.version or "unknown version", ", ".join(filter(None, remarks))
        yield paragraph(f"{version} ({about}) at {build.location}", "FlashInfer  ")
    yield paragraph(f"{gpu.name} ({gpu.architecture})" if gpu else "none", "GPU         ")
    for problem in build.problems:
        yield paragraph(problem, "Problem     ")

    rows = [("Model", "Backend", "Routing", "Workarounds")]
    for name, each in plans.items():
        ids = ", ".join(text.partition(":")[0] for text in each.workarounds)
        rows.append((name, each.backend or "none", each.routing or "-", ids or "-"))
    yield from ("", *table(rows))
    yield from _section("Workarounds", {name: each.workarounds for name, each in plans.items()})
    yield from _section("Caveats", {name: each.caveats for name, each in plans.items()})
    objections = {name: (*plan.objection_lines(each.rejected),) for name, each in plans.items()}
    yield from _section("Objections", objections)


def _section(title: str, texts: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
    """Give each text once, with the models that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for model, lines in texts.items():
        for line in lines:
            about.setdefault(line, []).append(model)
    if about:
        yield from ("", title)
    for line, names in about.items():
        yield paragraph(
            line if len(names) == len(texts) else f"{line} [{', '.join(names)}]", "  - "
        )
