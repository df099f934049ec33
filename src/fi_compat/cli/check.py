"""`fi-compat check`: a gate that says nothing unless it has a finding."""

import argparse
import sys
from collections.abc import Iterator

from fi_compat import plan
from fi_compat.backends import variables
from fi_compat.backends.registry import BACKENDS
from fi_compat.cli import builds, document, engines, flags, lineup, sources
from fi_compat.cli.engines import showing
from fi_compat.cli.readiness import AUTO, Readiness, Way
from fi_compat.cli.text import printable, show
from fi_compat.errors import unknown_name
from fi_compat.plan import Choice
from fi_compat.spec import LayerSpec, gpus

_REQUIREMENTS: dict[str | None, Way] = {
    None: AUTO,
    "native": (next(name for name in BACKENDS if "native" in BACKENDS[name].routings), "native"),
    **{backend: (backend, "auto") for backend in BACKENDS},
}


def add_to(add_parser: flags.AddParser) -> None:
    parser = add_parser(
        "check",
        help="exit 0 in silence if the models can run, for CI jobs and container builds",
        description="Exit 0 in silence if the installation is sound and every model can run. "
        "Otherwise say why on stderr, and exit 1. An engine that --engine names, or that needs the "
        "plug-in, gets a table. No kernel is run.",
    )
    flags.add_models(parser, None)
    parser.add_argument(
        "--require",
        metavar="BACKEND",
        help="trtllm, triton, reference, or native: trtllm with its own routing (default: any)",
    )
    parser.add_argument(
        "--through",
        choices=("prepare", "drop-in"),
        help="judge only fi_compat.prepare, or only the drop-in functions (default: both)",
    )
    parser.add_argument(
        "--offline",
        action="store_true",
        help="the image will run without a network, so it must hold FlashInfer's binaries",
    )
    flags.add_format(parser)
    flags.add_build(parser)
    engines.add_flag(parser)
    flags.add_gpu(parser, "this machine's, or b200 if it has none")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.require not in _REQUIREMENTS:
        raise unknown_name("requirement", options.require, filter(None, _REQUIREMENTS))
    asked = lineup.read(options)
    gpu = gpus.current() if options.gpu is None else gpus.named(options.gpu)
    build = sources.load(options.flashinfer)
    remarks = [*asked.remarks]
    if gpu is None and options.gpu is None:
        # A container is built without its GPU, and every model passes on a CPU.
        gpu = gpus.named("b200")
        remarks.append("no GPU here, so judging for a B200; --gpu names one.")

    here = Readiness(build, gpu, options.offline, ask_server=True)
    of_models = [
        line for name, spec in asked.specs.items() for line in _findings(here, name, spec, options)
    ]
    verdicts = engines.judge_of(options, asked)(build, gpu)
    for verdict in verdicts:
        if options.engine or verdict.needs_the_plug_in or verdict.unjudged_because:
            show(document.as_text(showing.parts(verdict, with_refusals=False)))
    findings = [*here.problems, *asked.refused.values(), *asked.faults, *of_models]
    findings += [line for verdict in verdicts for line in verdict.findings]
    for line in [*(f"fi-compat: {each}" for each in (*remarks, *here.remarks)), *findings]:
        print(printable(line), file=sys.stderr)
    return int(bool(findings))


def _findings(
    here: Readiness, name: str, spec: LayerSpec, options: argparse.Namespace
) -> Iterator[str]:
    required, way = options.require, _REQUIREMENTS[options.require]
    how = {None: "", "native": " with native routing"}.get(required, f" on {required}")
    if options.through != "drop-in" and (chosen := here.plan(spec, way)).backend is None:
        yield from _refusal(here, f"{name} cannot run{how}", chosen)
    elif options.through != "prepare":
        yield from _drop_in_findings(here, f"{name} cannot run{how}", spec, way)


def _drop_in_findings(here: Readiness, claim: str, spec: LayerSpec, required: Way) -> Iterator[str]:
    """These functions cannot repack weights, and variables steer them."""
    claim += " through the drop-in functions, which engines call"
    way = [*required]
    for place, variable in enumerate((variables.BACKEND, variables.ROUTING)):
        if (named := here.drop_in_way[place]) != "auto":
            claim += f", with {variable}={named}"
            if required[place] not in ("auto", named):
                yield f"{claim}. Unset it."
                return
            way[place] = named
    chosen = here.drop_in_plan(spec, (way[0], way[1]))
    if chosen is not None and chosen.backend is None:
        yield from _refusal(here, claim, chosen)
        yield "  If only fi_compat.prepare is used, give --through prepare."


def _refusal(here: Readiness, claim: str, chosen: Choice) -> Iterator[str]:
    yield f"{claim}. GPU: {builds.gpu_text(here.gpu)}; FlashInfer: {builds.build_text(here.build)}"
    yield from (f"  {line}" for line in plan.objection_lines(chosen.rejected))
