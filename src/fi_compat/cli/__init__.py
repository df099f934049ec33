"""The `fi-compat` command. Exits 0 for fine, 1 for a finding, 2 for a wrong call or bad input."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from fi_compat import __version__
from fi_compat.cli import check, choose, diff, report, streams, verify
from fi_compat.cli.text import printable
from fi_compat.errors import FiCompatError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, as for any other bad input."""
        self.exit(2, f"{self.prog}: error: {printable(message)}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    with streams.plain():
        return _run(arguments)


def _run(arguments: Sequence[str] | None) -> int:
    parser = _Parser(
        prog="fi-compat", description="Plan, compare and verify MoE layers on FlashInfer builds."
    )
    parser.add_argument("--version", action="version", version=f"fi-compat {__version__}")
    add_parser = parser.add_subparsers(dest="command", required=True).add_parser
    for command in (report, choose, diff, check, verify):
        command.add_to(add_parser)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except FiCompatError as error:
        print(f"fi-compat: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # noqa: BLE001 (Python would print its message as it is)
        streams.show_crash(error)
        return 1
    return status
