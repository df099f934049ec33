"""Keeps published releases in a cache, as the archives they come in. None is unpacked or run."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from fi_compat.cli.sources.project import BY_HAND, PROJECT
from fi_compat.errors import InputError
from fi_compat.probing import files
from fi_compat.probing.identity import parse_version

if TYPE_CHECKING:
    from fi_compat.cli.sources.index import File, Index

_PREFIX, _PARTIAL = "flashinfer_python-", ".partial"
_SUFFIXES = {True: ".whl", False: ".tar.gz"}
_ABANDONED_SECONDS = 3600


def cache() -> Path:
    if named := os.environ.get("FI_COMPAT_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fi_compat/releases").expanduser()


def release(version: Version | None) -> Path:
    """Return the archive of exactly this version, or of the newest final release for None."""
    if version and (path := _cached(version)):
        return path
    from fi_compat.cli.sources.index import connect  # Only a download imports unearth.

    with connect() as index:
        file = _choose(index, version)
        try:
            return _cached(file.version) or _download(index, file)
        except OSError as error:
            raise unwritable_cache(error) from error


def unwritable_cache(error: OSError) -> InputError:
    return InputError(
        f"The cache {cache()} cannot be written ({error.strerror}). "
        "Set FI_COMPAT_CACHE to a folder that can."
    )


def _cached(version: Version) -> Path | None:
    for suffix in _SUFFIXES.values():
        for path in cache().glob(f"{_PREFIX}*{suffix}"):
            if parse_version(path.name[len(_PREFIX) : -len(suffix)]) == version:
                with contextlib.suppress(InputError):  # A damaged entry is downloaded again.
                    files.load(path)
                    return path
    return None


def _choose(index: Index, version: Version | None) -> File:
    # An index that did not answer may hold a newer release than the others.
    if version is None and not index.failures:
        offered = (file.version for file in index.files if not file.link.is_yanked)
        version = max((each for each in offered if not each.is_prerelease), default=None)
    if matching := [file for file in index.files if file.version == version]:
        return max(matching, key=lambda file: (not file.link.is_yanked, file.link.is_wheel))

    published = sorted({file.version for file in index.files})
    guess = ""
    if version and published:
        guess = f" Did you mean {_nearest(version, published)}? The newest is {published[-1]}."
    if failures := "; ".join(dict.fromkeys(index.failures)):
        raise InputError(
            f"{PROJECT} {version or 'releases'} cannot be looked up ({failures})."
            f"{guess} Check the network and `pip config list`, {BY_HAND}."
        )
    if not guess:
        raise InputError(f"pip finds no release of {PROJECT}. Check `pip config list`, {BY_HAND}.")
    if version and (version.is_devrelease or version.local):
        guess += f" For a nightly or a fork, add its index to PIP_EXTRA_INDEX_URL, {BY_HAND}."
    raise InputError(f"Unknown version: pip finds no {PROJECT} {version}.{guess}")


def _nearest(version: Version, published: Iterable[Version]) -> Version:
    def distance(other: Version) -> tuple[int, ...]:
        # Once one number differs, the rest only say which end of that series is nearer.
        steps, side = [], 0
        for ours, theirs in zip((*version.release, 0, 0)[:3], (*other.release, 0, 0), strict=False):
            steps.append(side * theirs if side else abs(theirs - ours))
            side = side or (theirs > ours) - (theirs < ours)
        suffixed = other.is_prerelease, other.is_postrelease
        return *steps, suffixed != (version.is_prerelease, version.is_postrelease)

    return min(sorted(published, reverse=True), key=distance)


def _download(index: Index, file: File) -> Path:
    """Write under another name, and rename only what is whole and holds FlashInfer."""
    folder, name = cache(), f"{PROJECT} {file.version}"
    folder.mkdir(parents=True, exist_ok=True)
    _sweep(folder)
    algorithm, announced = file.hash()
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with (
        index.open(file) as (size, chunks),
        tempfile.TemporaryDirectory(_PARTIAL, dir=folder) as scratch,
    ):
        _refuse_oversize(name, size or 0)
        staged = Path(scratch, f"{_PREFIX}{file.version}{_SUFFIXES[file.link.is_wheel]}")
        with staged.open("wb") as target, contextlib.closing(_Progress(name, size)) as progress:
            for chunk in chunks:
                _refuse_oversize(name, target.tell() + len(chunk))
                target.write(chunk)
                digest.update(chunk)
                progress.show(target.tell())
        if announced and digest.hexdigest() != announced.lower():
            raise InputError(f"The download of {name} does not match the index's hash. Try again.")
        try:
            files.load(staged)
        except InputError as error:
            reason = str(error).replace(str(staged.absolute()), f"The download of {name}")
            raise InputError(reason) from error
        return staged.replace(folder / staged.name)


def _refuse_oversize(name: str, size: int) -> None:
    files.refuse_beyond(f"The download of {name}", size, files.MAX_ARCHIVE_BYTES, "as a file")


def _sweep(folder: Path) -> None:
    """Remove what a killed process left."""
    for path in folder.glob(f"*{_PARTIAL}/{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
                path.parent.rmdir()


class _Progress:
    """One line on stderr: redrawn on a terminal, and growing by quarters in a log."""

    def __init__(self, name: str, size: int | None) -> None:
        self._title = f"Downloading {name}" + (f" ({size / 1e6:.1f} MB)" if size else "")
        self._size, self._shown = size, -1

    def show(self, received: int) -> None:
        amount, unit = (
            (100 * received // self._size, "%") if self._size else (received >> 20, " MiB")
        )
        if sys.stderr.isatty():
            text = f"\r{self._title} {amount}{unit}"
        else:
            amount -= amount % 25
            text = self._title * (self._shown < 0) + f" {amount}{unit}"
        if amount > self._shown:
            self._shown = amount
            print(text, end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._shown >= 0:
            print(file=sys.stderr)
