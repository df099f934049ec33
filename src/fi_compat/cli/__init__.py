"""The `fi-compat` command. Exits 0 for fine, 1 for a finding, 2 for a wrong call or bad input."""

import argparse
import os
import sys
from collections.abc import Sequence

from fi_compat import __version__
from fi_compat.cli import check, diff, report, verify
from fi_compat.cli.text import printable
from fi_compat.errors import FiCompatError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fi-compat", description="Say how FP8 MoE layers would run on a FlashInfer build."
    )
    parser.add_argument("--version", action="version", version=f"fi-compat {__version__}")
    add_parser = parser.add_subparsers(dest="command", required=True).add_parser
    for command in (report, diff, check, verify):
        command.add_to(add_parser)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except FiCompatError as error:
        print(f"fi-compat: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `fi-compat report | head`. Keep the exit from flushing again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status
