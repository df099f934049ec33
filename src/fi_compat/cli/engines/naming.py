"""Turns what a user gives as `--engine` into the source of that engine."""

import contextlib
import os
import sys
import zipfile
from pathlib import Path

from fi_compat.cli.sources import download
from fi_compat.engines import engine
from fi_compat.engines.engine import NAMES, Engine
from fi_compat.errors import InputError, suggestion
from fi_compat.probing.identity import parse_version

KINDS = "vllm or sglang for the installed one, vllm==VERSION, a wheel, a folder, or none"
# The engines' Python is the same in all their wheels, so any machine can ask for these.
_PLATFORMS = "manylinux1_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 45))
_ANY_MACHINE = "--python-version=3.12", *(f"--platform={each}" for each in _PLATFORMS)


def load(text: str | None) -> list[Engine]:
    """A name comes before a path, since a checkout of an engine is often called by its name."""
    if text is None:
        return [found for name in NAMES if (found := engine.installed(name))]
    name, is_pinned, version = (each.strip() for each in text.lower().partition("=="))
    if name == "none" and not is_pinned:
        return []
    if name in NAMES:
        return [_release(name, version) if is_pinned else _installed(name)]
    if not (text and os.path.lexists(os.path.expanduser(text))):
        guess = suggestion(name, (*NAMES, "none"))
        raise InputError(
            f"--engine {text!r} is no engine, and does not exist.{guess} Name {KINDS}."
        )
    if found_there := engine.at(Path(text).expanduser()):
        return found_there
    raise InputError(
        f"{text} holds neither vLLM nor SGLang. Name the engine's package, the folder around it "
        "(site-packages or a checkout), a virtual environment or a wheel."
    )


def _installed(name: str) -> Engine:
    if found := engine.installed(name):
        return found
    raise InputError(
        f"{name} is not installed for {sys.executable}. Name a release, as in {name}==VERSION, or "
        "the folder of the environment that has it."
    )


def _release(name: str, text: str) -> Engine:
    version = parse_version(text)
    if version is None:
        raise InputError(f"--engine {name}=={text}: {text!r} is not a version.")
    if (here := engine.installed(name)) and parse_version(here.version) == version:
        return here
    kept = download.cache() / "engines" / f"{name}-{version}.zip"
    with contextlib.suppress(InputError):  # An entry that is absent or damaged is downloaded.
        if found := engine.at(kept):
            return found[0]
    with download.staged_wheel(name, version, _ANY_MACHINE) as wheel:
        staged = _python_of(wheel)
        if not engine.at(staged):
            raise InputError(f"{wheel.name} does not hold {name}. Name a wheel or a folder.")
        kept.parent.mkdir(exist_ok=True)
        staged.replace(kept)
    return engine.at(kept)[0]


def _python_of(wheel: Path) -> Path:
    """Copy the Python and the metadata, a tenth of the wheel, into an archive beside it."""
    copy = wheel.with_suffix(".zip")
    with (
        zipfile.ZipFile(wheel) as whole,
        zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as python,
    ):
        for member in whole.namelist():
            if member.endswith((".py", "/METADATA")):
                python.writestr(member, whole.read(member))
    return copy
