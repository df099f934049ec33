"""The commands that put one FlashInfer build into an environment, with pip or with uv."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from fi_compat import versions
from fi_compat.cli.document import Commands, Folded, Part, Sentence
from fi_compat.cli.sources import download
from fi_compat.cli.sources.download import FIRST_WHEEL, PROJECT
from fi_compat.features import Features
from fi_compat.probing.commands import CUBIN, JIT_CACHE
from fi_compat.probing.identity import parse_version

# The known releases from 0.7.7 on ask for an nccl-extensions that an index may lack, and that only
# flashinfer.moe_ep uses. The release before them brings their other dependencies.
_FIRST_UNRESOLVED, _BEFORE_THAT = "0.7.7", "0.7.6.post1"
# vLLM and SGLang keep setuptools below 81.
_TO_BUILD = "setuptools>=77,<81", "packaging>=24"
_PUBLISHED = "release", "post", "candidate"
_TOOLS = {"pip": (["pip"], ["-y"]), "uv": (["uv", "pip"], [])}


class Steps(NamedTuple):
    beside_an_engine: list[str]
    """Once the engine is installed. They leave every package that it pins alone, but FlashInfer."""
    without_an_engine: list[str]


def steps(build: Features) -> dict[str, Steps] | None:
    """By tool. None for a build that is neither published nor in a file or a checkout here."""
    target = _target(build)
    if target is None:
        return None
    return {name: _steps(build, target, *words) for name, words in _TOOLS.items()}


def to_dict(build: Features) -> dict[str, object] | None:
    found = steps(build)
    if found is None:
        return None
    return {"python": build.python} | {name: s._asdict() for name, s in found.items()}


def parts(build: Features) -> Iterator[Part]:
    found = steps(build)
    if found is None:
        yield Sentence("This build is not published: install it from the files it was made of.")
        return
    if not _runs_on_this_python(build):
        here = "{}.{}".format(*sys.version_info)
        yield Sentence(f"It needs Python {build.python}, and this is {here}: install it there.")
    for tool, each in found.items():
        both = (
            Commands(f"With {tool}, once the engine is installed", each.beside_an_engine),
            Commands(f"With {tool}, without an engine", each.without_an_engine),
        )
        yield Folded(f"Installing it with {tool}", both)


def _steps(build: Features, target: str, tool: list[str], unasked: list[str]) -> Steps:
    def install(*words: str) -> str:
        return shlex.join([*tool, "install", *words])

    # Those of another version keep most builds from being imported.
    clear = shlex.join([*tool, "uninstall", *unasked, CUBIN, JIT_CACHE])
    if versions.precedes(build, FIRST_WHEEL):
        # The sdists ask for a withdrawn apache-tvm-ffi, both to be built and to run. Otherwise
        # they need what the first wheel needs.
        swap = [install(*_TO_BUILD), install("--no-deps", "--no-build-isolation", target)]
        return Steps([clear, *swap], [clear, install(f"{PROJECT}=={FIRST_WHEEL}"), *swap])
    swap = [install("--no-deps", target)]
    if versions.precedes(build, _FIRST_UNRESOLVED) or versions.is_newer(build):
        return Steps([clear, *swap], [clear, install(target)])
    return Steps([clear, *swap], [clear, install(f"{PROJECT}=={_BEFORE_THAT}"), *swap])


def _target(build: Features) -> str | None:
    """A file that the user named comes first: it may differ from the release of its version."""
    path = Path(build.location or "")
    is_source = path.is_absolute() and (
        os.path.isfile(path) or os.path.isfile(path / "version.txt")
    )
    version = parse_version(build.version or "") if build.kind in _PUBLISHED else None
    if version and (not is_source or path.is_relative_to(download.cache().absolute())):
        return f"{PROJECT}=={version}"
    if not is_source:
        return None
    # Installers read ; # and [ in a path as syntax, quoted or not. And stdout may only take ASCII.
    return str(path) if re.fullmatch(r"[\w./+ -]+", str(path), re.ASCII) else path.as_uri()


def _runs_on_this_python(build: Features) -> bool:
    try:
        return SpecifierSet(build.python or "").contains("{}.{}.{}".format(*sys.version_info))
    except InvalidSpecifier:
        return False
