"""The flags that several commands share, and what they come to."""

import argparse
import json
from collections.abc import Callable, Iterable, Mapping

from fi_compat import models
from fi_compat.cli import document, sources
from fi_compat.cli.text import show
from fi_compat.spec import formats
from fi_compat.spec.layer import MOST_RANKS

AddParser = Callable[..., argparse.ArgumentParser]


def up_to(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 100 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r:.40} is not a whole number from 1 to {most}")
        return int(text)

    return parse


def add_build(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--flashinfer", metavar="BUILD", help=f"{sources.KINDS} (default: the installed build)"
    )


def add_gpu(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--gpu",
        metavar="NAME",
        help=f"such as b200, sm_103, cpu, or a name from nvidia-smi (default: {default})",
    )


def add_models(parser: argparse.ArgumentParser, default: str | None) -> None:
    """`default=None` makes the flag required."""
    parser.add_argument(
        "--model",
        action="extend",
        nargs="+",
        required=default is None,
        help="one or more config.json files, checkpoint folders, hub ids or names: "
        + ", ".join(models.MODELS)
        + (f" (default: {default})" if default else ""),
    )
    for flag, what in (("--tp", "the intermediate size"), ("--ep", "the experts")):
        parser.add_argument(
            flag, metavar="N", type=up_to(MOST_RANKS), default=1, help=f"split {what} over N ranks"
        )


def add_format(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(each.name for each in formats.FORMATS)
    parser.add_argument(
        "--format", metavar="NAME", help=f"plan for weights in this format: {names} (default: "
        "each model's own)"
    )  # fmt: skip


def add_styles(parser: argparse.ArgumentParser) -> None:
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--markdown", action="store_true", help="print Markdown for a pull request")
    style.add_argument("--json", action="store_true", help="print JSON")


def print_result(
    options: argparse.Namespace, data: Mapping[str, object], parts: Iterable[document.Part]
) -> None:
    if options.json:
        show(json.dumps(data, indent=2))
    else:
        show((document.as_markdown if options.markdown else document.as_text)(parts))


def facts(options: argparse.Namespace) -> list[tuple[str, str]]:
    """What these flags have changed."""
    ranks = [("Ranks", f"TP {options.tp} x EP {options.ep}")] * (options.tp * options.ep > 1)
    format = vars(options).get("format")
    return [*ranks, ("Format", format)] if format else ranks
