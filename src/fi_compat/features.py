"""The probe and its record: what one FlashInfer build is, read from its files alone."""

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from packaging.version import Version

from fi_compat.errors import InputError
from fi_compat.probing import (
    files,
    identity,
    installation,
    limits,
    markers,
    packages,
    python_api,
    records,
)

Value = TypeVar("Value", covariant=True)


class Table(Mapping[str, Value]):
    """A mapping that can be hashed and pickled, and cannot be changed."""

    def __init__(self, entries: Mapping[str, Value] | None = None) -> None:
        self._entries = dict(entries or {})

    def __getitem__(self, key: str) -> Value:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


@dataclass(frozen=True)
class Features:
    """One build. A marker or limit that is left out is unknown, which is not the same as false."""

    status: Literal["ok", "missing", "broken"]
    version: str | None = None
    kind: str | None = None
    """release, candidate, post, nightly, local or checkout."""
    commit: str | None = None
    location: str | None = None
    """The folder or archive that was read. None for the packaged record of a release."""
    problems: tuple[str, ...] = ()
    """What is wrong with the installation. Only some problems make it `broken`."""
    parameters: Table[tuple[str, ...]] = Table()
    """Each MoE function's parameters, in order."""
    required: Table[tuple[str, ...]] = Table()
    """Those of them that have no default."""
    enums: Table[Table[int]] = Table()
    limits: Table[tuple[tuple[int, int], ...]] = Table()
    """For each routing method that is implemented, its widest (experts, top_k) pairs."""
    markers: Table[bool] = Table()
    defaults: Table[Table[str]] = Table()
    """Each MoE function's default values, as its source spells them."""
    artifact: str | None = None
    """The name of its closed GEMM binaries."""
    companions: Table[str] = Table()
    """The versions of the packages beside it that it depends on."""
    python: str | None = None
    """The versions of Python that it can be installed on, such as `>=3.10`."""

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data."""
        return {field.name: _thaw(getattr(self, field.name)) for field in dataclasses.fields(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Features":
        """Invert `to_dict`, ignoring keys that later releases add."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: _freeze(value) for name, value in data.items() if name in names})


def _thaw(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _thaw(item) for key, item in value.items()}
    return [_thaw(item) for item in value] if isinstance(value, tuple) else value


def _freeze(value: object) -> Any:
    if isinstance(value, Mapping):
        return Table({key: _freeze(item) for key, item in value.items()})
    return tuple(_freeze(item) for item in value) if isinstance(value, list | tuple) else value


def probe(path: str | os.PathLike[str] | None = None) -> Features:
    """Describe a FlashInfer build without importing it, or torch.

    `path` is an installed package, a checkout, a wheel or an sdist. Without it, the build that
    `import flashinfer` would load is probed, once per process; missing or broken is then an answer.
    """
    return _installed() if path is None else _read(Path(path).expanduser(), in_use=False)


def recorded(version: Version) -> Features | None:
    """What `probe` finds in this published release, if the package has it on record."""
    fields = records.by_version().get(version)
    return Features.from_dict(fields) if fields else None


@functools.cache
def _installed() -> Features:
    try:
        found = importlib.util.find_spec("flashinfer")
    except (ImportError, ValueError) as error:
        return Features("broken", problems=(f"flashinfer cannot be located: {error}",))
    if found is None or found.origin is None:  # No origin: a stray folder of that name.
        return Features("missing")
    package = Path(found.origin).parent
    try:
        return _read(package, in_use=True)
    except InputError as error:
        return Features("broken", location=str(package), problems=(str(error),))


def _read(path: Path, in_use: bool) -> Features:
    build = files.load(path)
    api = python_api.read(build)
    texts = markers.Texts(build, api)
    who, artifact = identity.read(build), identity.artifact_path(build)
    found = installation.problems(build, who.version, in_use)
    broken = bool(api.problems) or any(problem.fatal for problem in found)
    return Features.from_dict(
        {
            "status": "broken" if broken else "ok",
            **who._asdict(),
            "location": str(build.location),
            "problems": [*api.problems, *(problem.text for problem in found)],
            "parameters": api.parameters,
            "required": api.required,
            "enums": api.enums,
            "limits": limits.read(texts),
            "markers": markers.read(texts),
            "defaults": api.defaults,
            "artifact": artifact and artifact.partition("/")[2],
            "companions": installation.companions_of(build, in_use),
            "python": packages.python_range(build),
        }
    )
