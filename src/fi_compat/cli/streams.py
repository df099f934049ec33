"""Keeps all that the command prints as plain text, whoever prints it.

Paths, configs and servers' answers also reach the streams through warnings, logs and tracebacks.
"""

import contextlib
import io
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import TextIO, cast

from fi_compat.cli.text import printable

_REDRAW = re.compile(r"(\r(\x1b\[K)?)?")
"""How a progress line starts."""


class _Plain:
    """A stream that spells out control characters, but for ends of lines and a redraw."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        redraw = _REDRAW.match(text)
        start = redraw.end() if redraw else 0
        self._stream.write(text[:start] + _by_line(text[start:]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class _Record(logging.LogRecord):
    def getMessage(self) -> str:
        return printable(super().getMessage())


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """A warning or a log record is one line, so that a newline in it cannot pass for our own."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As stderr does: a path may not fit.
    before = sys.stdout, sys.stderr, warnings.formatwarning, logging.getLogRecordFactory()
    # A stream that the caller has closed is None.
    sys.stdout, sys.stderr = (each and cast(TextIO, _Plain(each)) for each in before[:2])
    warnings.formatwarning = _warning
    logging.setLogRecordFactory(_Record)
    try:
        yield
    finally:
        sys.stdout, sys.stderr, warnings.formatwarning = before[:3]
        logging.setLogRecordFactory(before[3])


def show_crash(error: Exception) -> None:
    """Print Python's traceback, with each exception's message on one line."""
    for part in traceback.format_exception(error):
        is_frame = part.startswith("  ")
        print((_by_line if is_frame else printable)(part.strip("\n")), file=sys.stderr)


def _warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    line: str | None = None,
) -> str:
    return f"fi-compat: {category.__name__}: {printable(str(message))}\n"


def _by_line(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
