"""Arguments that an engine's layer knows, and that its call to FlashInfer leaves out or alters.

The plug-in states them around the engine's own code, and the functions that it calls put them in.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

_stated: ContextVar[Mapping[str, object] | None] = ContextVar("overrides", default=None)
current = _stated.get


@contextlib.contextmanager
def stated(arguments: Mapping[str, object]) -> Iterator[None]:
    """Not for code that torch.compile traces: its calls are made later."""
    token = _stated.set(arguments)
    try:
        yield
    finally:
        _stated.reset(token)
