"""The flags that several commands share, and what they come to."""

import argparse
from collections.abc import Callable

from fi_compat import models
from fi_compat.cli import sources
from fi_compat.errors import InputError
from fi_compat.spec import LayerSpec, sharding

AddParser = Callable[..., argparse.ArgumentParser]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def add_build(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--flashinfer", metavar="BUILD", help=f"{sources.KINDS} (default: the installed build)"
    )


def add_gpu(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--gpu", metavar="NAME", help=f"such as b200, h100, sm_103 or cpu (default: {default})"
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
            flag, metavar="N", type=positive, default=1, help=f"split {what} over N ranks"
        )


def layers(options: argparse.Namespace) -> dict[str, LayerSpec]:
    """Each model's whole layer, by the name that it is shown under."""
    return dict(map(models.resolve, options.model or models.MODELS))


def shares(options: argparse.Namespace, whole: dict[str, LayerSpec]) -> dict[str, LayerSpec]:
    """The first rank's share of each layer, which no other rank's exceeds."""
    found = {}
    for name, spec in whole.items():
        try:
            found[name] = sharding.shard(spec, tp_size=options.tp, ep_size=options.ep)
        except InputError as error:
            raise InputError(f"{name} with --tp {options.tp} --ep {options.ep}: {error}") from error
    return found


def ranks_facts(options: argparse.Namespace) -> list[tuple[str, str]]:
    return [("Ranks", f"TP {options.tp} x EP {options.ep}")] * (options.tp * options.ep > 1)
