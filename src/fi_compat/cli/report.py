"""`fi-compat report`: the build, the GPU, and each model's plan."""

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any

from fi_compat import __version__, plan
from fi_compat.backends.base import ids
from fi_compat.cli import builds, document, flags, sources
from fi_compat.cli.document import Facts, Grid, Part, by_model
from fi_compat.cli.sources.saved import SCHEMA
from fi_compat.cli.text import show
from fi_compat.features import Features
from fi_compat.plan import Choice
from fi_compat.spec import LayerSpec, gpus
from fi_compat.spec.gpus import Gpu


def add_to(add_parser: flags.AddParser) -> None:
    parser = add_parser(
        "report",
        help="show the build, the GPU and each model's plan",
        description="Show the build, the GPU and each model's plan. Exits 1 if the installation "
        "has a problem or a model has no backend.",
    )
    flags.add_build(parser)
    flags.add_gpu(parser, "this machine's")
    flags.add_models(parser, "all of those names")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    specs = flags.shares(options, flags.layers(options))
    gpu = gpus.current() if options.gpu is None else gpus.named(options.gpu)
    build = sources.load(options.flashinfer)
    plans = {name: plan.choose(build, gpu, spec) for name, spec in specs.items()}
    if options.json:
        show(json.dumps(_as_json(options, build, gpu, specs, plans), indent=2))
    else:
        show(document.as_text(_parts(options, build, gpu, specs, plans)))
    return int(bool(build.problems) or any(each.backend is None for each in plans.values()))


def _as_json(
    options: argparse.Namespace,
    build: Features,
    gpu: Gpu | None,
    specs: Mapping[str, LayerSpec],
    plans: Mapping[str, Choice],
) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "fi_compat": __version__,
        "flashinfer": builds.build_json(build),
        "gpu": builds.gpu_json(gpu),
        "tp": options.tp,
        "ep": options.ep,
        "problems": build.problems,
        "models": [
            {
                "name": name,
                "format": spec.format.name,
                "local_experts": spec.local_experts,
                "intermediate": spec.intermediate,
                **plans[name].to_dict(),
            }
            for name, spec in specs.items()
        ],
    }


def _parts(
    options: argparse.Namespace,
    build: Features,
    gpu: Gpu | None,
    specs: Mapping[str, LayerSpec],
    plans: Mapping[str, Choice],
) -> Iterator[Part]:
    where = f" at {build.location}" if build.location else ""
    ranks = flags.ranks_facts(options)
    yield Facts(
        [
            ("FlashInfer", builds.build_text(build) + where),
            ("GPU", builds.gpu_text(gpu)),
            *ranks,
            *(("Problem", problem) for problem in build.problems),
        ]
    )
    rows = [("Model", *["Experts x width"] * bool(ranks), "Backend", "Routing", "Workarounds")]
    for name, each in plans.items():
        share = [f"{specs[name].local_experts} x {specs[name].intermediate}"] * bool(ranks)
        names = ", ".join(ids(each.assessment.workarounds))
        rows.append((name, *share, each.backend or "none", each.routing or "-", names or "-"))
    yield Grid(rows)
    yield by_model("Workarounds", {name: each.workarounds for name, each in plans.items()})
    yield by_model("Caveats", {name: each.caveats for name, each in plans.items()})
    objections = {name: plan.objection_lines(each.rejected) for name, each in plans.items()}
    yield by_model("Objections", objections)
