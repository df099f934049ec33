"""`fi-compat check`: a gate that says nothing unless it has a finding."""

import argparse
import sys
from collections.abc import Iterator

from fi_compat import plan
from fi_compat.backends.registry import BACKENDS
from fi_compat.cli import builds, flags, lineup, readiness, sources
from fi_compat.cli.text import printable
from fi_compat.errors import unknown_name
from fi_compat.features import Features
from fi_compat.plan import Choice
from fi_compat.spec import gpus
from fi_compat.spec.gpus import Gpu

_REQUIREMENTS: dict[str | None, tuple[str, str]] = {
    None: ("auto", "auto"),
    "native": (next(name for name in BACKENDS if "native" in BACKENDS[name].routings), "native"),
    **{backend: (backend, "auto") for backend in BACKENDS},
}


def add_to(add_parser: flags.AddParser) -> None:
    parser = add_parser(
        "check",
        help="exit 0 in silence if the models can run, for CI jobs and container builds",
        description="Exit 0 in silence if the installation is sound and every model can run. "
        "Otherwise say why on stderr, and exit 1. Nothing is run.",
    )
    flags.add_models(parser, None)
    parser.add_argument(
        "--require",
        metavar="BACKEND",
        help="trtllm, triton, reference, or native: trtllm with its own routing (default: any)",
    )
    parser.add_argument(
        "--offline",
        action="store_true",
        help="the image will run without a network, so it must hold FlashInfer's binaries",
    )
    flags.add_format(parser)
    flags.add_build(parser)
    flags.add_gpu(parser, "this machine's, or b200 if it has none")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.require not in _REQUIREMENTS:
        raise unknown_name("requirement", options.require, filter(None, _REQUIREMENTS))
    asked = lineup.read(options)
    gpu = gpus.current() if options.gpu is None else gpus.named(options.gpu)
    build = sources.load(options.flashinfer)
    if gpu is None and options.gpu is None:
        # A container is built without its GPU, and every model passes on a CPU.
        gpu = gpus.named("b200")
        print("fi-compat: no GPU here, so judging for a B200; --gpu names one.", file=sys.stderr)

    way = _REQUIREMENTS[options.require]
    plans = {name: plan.choose(build, gpu, spec, *way) for name, spec in asked.specs.items()}
    findings = [*build.problems, *asked.refused.values()]
    findings += readiness.problems(build, plans.values(), options.offline, ask_server=True)
    for name, chosen in plans.items():
        findings += _findings(build, gpu, name, chosen, options.require)
    for finding in findings:
        print(printable(finding), file=sys.stderr)
    return int(bool(findings))


def _findings(
    build: Features, gpu: Gpu | None, name: str, chosen: Choice, required: str | None
) -> Iterator[str]:
    if chosen.backend is None:
        how = {None: "", "native": " with native routing"}.get(required, f" on {required}")
        where = f"GPU: {builds.gpu_text(gpu)}; FlashInfer: {builds.build_text(build)}"
        yield f"{name} cannot run{how}. {where}"
        yield from (f"  {line}" for line in plan.objection_lines(chosen.rejected))
