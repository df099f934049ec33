"""Keeps downloaded wheels in a cache. None is installed or run."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from fi_compat.cli.sources import pip
from fi_compat.errors import InputError
from fi_compat.probing import files
from fi_compat.probing.identity import parse_version

PROJECT = "flashinfer-python"
FIRST_WHEEL = "0.5.0"
"""Earlier releases are published only as sdists."""
_PREFIX = "flashinfer_python-"


def cache() -> Path:
    if named := os.environ.get("FI_COMPAT_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fi_compat/releases").expanduser()


def release(version: Version | None) -> Path:
    """Return FlashInfer's wheel of this version, or of the newest final release for None."""
    for path in cache().glob(f"{_PREFIX}*.whl") if version else ():
        if parse_version(path.stem.removeprefix(_PREFIX)) == version:
            with contextlib.suppress(InputError):  # A damaged entry is downloaded again.
                files.load(path)
                return path
    with staged_wheel(PROJECT, version) as wheel:
        try:
            files.load(wheel)
        except InputError as error:
            raise InputError(str(error).replace(str(wheel), wheel.name)) from error
        return wheel.replace(cache() / f"{_PREFIX}{wheel.name.split('-')[1]}.whl")


@contextlib.contextmanager
def staged_wheel(
    project: str, version: Version | None, options: Sequence[str] = ()
) -> Iterator[Path]:
    """Download a wheel into a folder of its own inside the cache, which is deleted afterwards.

    The caller renames what it keeps into place, so no other process sees half a file.
    """
    try:
        cache().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=cache()) as scratch:
            yield pip.download(project, version, Path(scratch).absolute(), options)
    except OSError as error:
        raise InputError(
            f"The cache {cache()} cannot be written ({error.strerror}). "
            "Set FI_COMPAT_CACHE to a folder that can."
        ) from error
