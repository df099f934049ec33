"""Where FlashInfer and Triton keep what they compile, and whether they can write there."""

import os
from collections.abc import Iterator
from pathlib import Path


def of_flashinfer() -> Path:
    base = os.path.expanduser(os.environ.get("FLASHINFER_WORKSPACE_BASE") or "~")
    return Path(base, ".cache", "flashinfer").absolute()


def flashinfer_problems() -> Iterator[str]:
    if not _is_writable(cache := of_flashinfer()):
        yield (
            f"FlashInfer's cache {cache} cannot be written, which it needs even with prebuilt "
            "modules. Set FLASHINFER_WORKSPACE_BASE to a writable folder."
        )


def triton_objections() -> Iterator[str]:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache").absolute()
    if not (os.environ.get("TRITON_CACHE_MANAGER") or _is_writable(cache)):
        yield f"Triton's cache {cache} cannot be written; set TRITON_CACHE_DIR to a writable folder"


def _is_writable(cache: Path) -> bool:
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.lexists(folder))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
