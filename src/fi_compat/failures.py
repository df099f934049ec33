"""Which failures are worth remembering, and for how long.

A download or a compilation can take a minute to fail, and a model has dozens of layers that would
each wait for it. But its cause may pass. So one failure bars nothing, and a repeated one stands
only in proportion to the time that it wasted. A lack of memory says nothing about what was tried.
"""

import errno
import re
from collections.abc import Hashable, Iterator
from time import monotonic
from typing import NamedTuple

_PATIENCE = 10
"""A repeated failure stands for this many times as long as it took."""
# PyTorch, the driver, Triton's loader, cuBLAS and FlashInfer all raise a plain RuntimeError.
_FULL_GPU = re.compile(
    r"CUDA.*(out of memory|OUT_OF_MEMORY)|cudaErrorMemoryAllocation|_STATUS_ALLOC_FAILED"
    r"|NOT_INITIALIZED when calling `cublasCreate"
)
_FULL_HOST = re.compile(r"can't allocate memory|std::bad_alloc")


class _Failure(NamedTuple):
    reason: str
    until: float


_last: dict[Hashable, _Failure] = {}


def standing(task: Hashable) -> str | None:
    """Why this task is not worth trying just now."""
    failure = _last.get(task)
    return failure.reason if failure and monotonic() < failure.until else None


class Trial:
    """One try at a task, timed from now."""

    def __init__(self, task: Hashable) -> None:
        self._task, self._started = task, monotonic()

    def succeeded(self) -> None:
        _last.pop(self._task, None)

    def failed(self, reason: str) -> None:
        now = monotonic()
        pause = _PATIENCE * (now - self._started) if self._task in _last else 0
        _last[self._task] = _Failure(reason, now + pause)


def forget() -> None:
    _last.clear()


def is_full_gpu(error: BaseException) -> bool:
    return any(
        type(each).__name__ == "OutOfMemoryError" or _FULL_GPU.search(str(each))
        for each in _causes(error)
    )


def is_full_host(error: BaseException) -> bool:
    """Out of memory, or of stack."""
    return any(
        isinstance(each, MemoryError | RecursionError)
        or (isinstance(each, OSError) and each.errno == errno.ENOMEM)
        or (isinstance(each, RuntimeError) and _FULL_HOST.search(str(each)))
        for each in _causes(error)
    )


def in_words(error: BaseException) -> str:
    """On one line. Triton's compiler shows only source code, and leaves the why to the cause."""
    *_, root = _causes(error)
    said = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
    why = " ".join(str(root).split())[-200:]
    return said if root is error or why in said else f"{said}, caused by {why}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Not `__context__`, which may be an error that our caller is recovering from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__
