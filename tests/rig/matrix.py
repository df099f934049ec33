"""The pins in matrix.yaml. Imported by noxfile.py too, so it needs only PyYAML and packaging."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]
_MATRIX = yaml.safe_load((ROOT / "matrix.yaml").read_text())


@dataclass(frozen=True)
class Pin:
    version: str
    why: str = ""
    launcher: bool = False
    hopper: bool = False
    cutlass: Sequence[str] = ()

    @property
    def nightly(self):
        return ".dev" in self.version

    @property
    def levels(self):
        return [
            "python",
            *(each for each in ("launcher", "hopper", "cutlass") if getattr(self, each)),
        ]

    def has(self, format):
        """Does this build have a kernel for the format? If so, each of its levels runs it."""
        return Version(self.version) >= Version(_MATRIX["formats_since"].get(format, "0"))


@dataclass(frozen=True)
class Engine:
    name: str
    version: str
    why: str = ""
    builds: Sequence[str] = ()
    ci: Sequence[str] = ()
    hopper: Sequence[str] = ()

    @property
    def release(self):
        return Version(self.version)

    def __str__(self):
        return f"{self.name}=={self.version}"


ENGINES = [Engine(**entry) for entry in _MATRIX["engines"]]
NIGHTLY_INDEX = _MATRIX["nightly_index"]
PINS = {entry["version"]: Pin(**entry) for entry in _MATRIX["builds"]}
