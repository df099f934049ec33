"""Lays text out for a terminal."""

import shutil
import textwrap
from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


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
