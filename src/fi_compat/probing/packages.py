"""Reads the metadata of installed packages: their versions, and what they ask of one another."""

import importlib.metadata
import re
from collections.abc import Iterable, Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from fi_compat.probing.files import BuildFiles

TVM_FFI = "apache-tvm-ffi"
# FlashInfer 0.4.1 pins a beta that was withdrawn. It runs on the range that 0.5.0 asks for.
_WITHDRAWN, _IN_ITS_PLACE = re.compile(r"==0\.1\.0b\d+"), ">=0.1,<0.2"


def versions_of(names: Iterable[str], folders: list[str]) -> dict[str, str]:
    return {name: version for name in names if (version := version_of(name, folders))}


def version_of(name: str, folders: list[str]) -> str | None:
    for distribution in importlib.metadata.distributions(name=name, path=folders):
        if "Version" in distribution.metadata:
            return distribution.version
    return None


def wanted_by_build(build: BuildFiles, name: str) -> SpecifierSet | None:
    """None if the build's metadata does not ask for the package."""
    return _range(name, _field(build, "Requires-Dist"))


def python_range(build: BuildFiles) -> str | None:
    return next(iter(_field(build, "Requires-Python")), None)


def wanted_by_installed(name: str, folders: list[str]) -> dict[str, SpecifierSet]:
    """The range that each installed package asks for, by that package's name and version."""
    return {
        f"{each.name} {each.version}": wanted
        for each in importlib.metadata.distributions(path=folders)
        if (wanted := _range(name, each.requires or ()))
    }


def _field(build: BuildFiles, field: str) -> list[str]:
    texts = (text for name, text in build.texts.items() if name.endswith(("METADATA", "PKG-INFO")))
    return re.findall(rf"(?m)^{field}: *(.*)", "\n".join(texts))


def _range(name: str, lines: Iterable[str]) -> SpecifierSet | None:
    ranges = [str(each.specifier) for each in _requirements(name, lines)]
    if not ranges:
        return None
    joined = ",".join(ranges)
    return SpecifierSet(_WITHDRAWN.sub(_IN_ITS_PLACE, joined) if name == TVM_FFI else joined)


def _requirements(name: str, lines: Iterable[str]) -> Iterator[Requirement]:
    """Those for this package that hold here, without extras."""
    for line in lines:
        if canonicalize_name(re.split(r"[^\w.-]", line, maxsplit=1)[0]) != name:
            continue
        try:
            found = Requirement(line)
        except InvalidRequirement:
            continue
        if found.marker is None or found.marker.evaluate({"extra": ""}):
            yield found
