"""Keeps compiled kernels on disk, in Triton's cache: whoever keeps that warm keeps these too.

A file appears whole or not at all, so ranks may start at once. It begins with a digest of its
code, since the driver does not check what it loads.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from fi_compat.errors import warn_once

_NAME = "hopper_experts.bin"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cached(description: str, compile: Callable[[], bytes]) -> bytes:
    """`description` has everything that the code depends on."""
    key = hashlib.sha256(description.encode()).hexdigest()
    if code := _read(key):
        return code
    code = compile()
    try:
        get_cache_manager(key).put(_digest(key, code) + code, _NAME, binary=True)
    except OSError as error:
        warn_once(
            f"The Hopper kernel cannot be kept in Triton's cache ({error.strerror}), so every "
            "start compiles it. Set TRITON_CACHE_DIR to a folder that can be written."
        )
    return code


def _read(key: str) -> bytes | None:
    try:
        path = get_cache_manager(key).get_file(_NAME)
        content = Path(path).read_bytes() if path else b""
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
