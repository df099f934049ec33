"""Lays text out for a terminal."""

import os
import shutil
import sys
import textwrap
from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show(text: str) -> None:
    """Print a result. A reader that stops early, as `head` does, leaves the exit status alone."""
    try:
        print(text, flush=True)
    except BrokenPipeError:  # Keep the exit from flushing again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def paragraph(text: str, first: str = "") -> str:
    """Wrap to the terminal, hanging under the end of the prefix `first`."""
    width = max(60, min(shutil.get_terminal_size((100, 24)).columns, 120))
    return textwrap.fill(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align columns. The last one wraps."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return [paragraph(row[-1], "".join(map(str.ljust, row[:-1], widths))) for row in rows]
