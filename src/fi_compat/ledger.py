"""What this process has prepared so far, for the plug-in's summary at start-up."""

import contextlib
import time
from collections.abc import Iterator

plans: dict[str, str] = {}
"""By a few words on a kind of layer, a few on what it got."""

seconds = 0.0
"""Spent in reading source, planning, repacking, compiling and checking."""


@contextlib.contextmanager
def timed() -> Iterator[None]:
    global seconds
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds += time.perf_counter() - start
