"""What this process has prepared so far, for the plug-in's summary at start-up."""

import collections
import contextlib
import time
from collections.abc import Iterator

layers = collections.Counter[str]()
"""How many layers got each plan, by a few words on the layer and its backend."""

seconds = 0.0
"""Spent in planning, repacking, compiling and checking."""


@contextlib.contextmanager
def timed() -> Iterator[None]:
    global seconds
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds += time.perf_counter() - start
