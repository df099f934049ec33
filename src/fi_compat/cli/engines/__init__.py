"""`--engine`: whether vLLM or SGLang runs on a build, from the table that the plug-in reads."""

import argparse
from collections.abc import Callable

from fi_compat.cli.engines import naming
from fi_compat.cli.engines.verdict import Verdict, deployments, judge
from fi_compat.cli.lineup import Lineup
from fi_compat.cli.readiness import Readiness
from fi_compat.features import Features
from fi_compat.spec.gpus import Gpu

__all__ = ["Verdict", "add_flag", "judge_of"]


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine", metavar="ENGINE", help=f"{naming.KINDS} (default: those that are installed)"
    )


def judge_of(
    options: argparse.Namespace, asked: Lineup
) -> Callable[[Features, Gpu | None], list[Verdict]]:
    """Return what gives each engine's verdict on a build and a GPU. Each engine is read once."""
    engines = naming.load(options.engine)
    served = deployments(options, asked) if engines else {}
    return lambda build, gpu: [judge(each, Readiness(build, gpu), served) for each in engines]
