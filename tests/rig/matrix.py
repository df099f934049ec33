"""The pins in matrix.yaml. Imported by noxfile.py too, so it needs nothing but PyYAML."""

from dataclasses import dataclass
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
_MATRIX = yaml.safe_load((ROOT / "matrix.yaml").read_text())


@dataclass(frozen=True)
class Pin:
    version: str
    why: str = ""
    launcher: bool = False
    hopper: bool = False

    @property
    def nightly(self):
        return ".dev" in self.version

    @property
    def levels(self):
        return ["python"] + ["launcher"] * self.launcher + ["hopper"] * self.hopper


NIGHTLY_INDEX = _MATRIX["nightly_index"]
PINS = {entry["version"]: Pin(**entry) for entry in _MATRIX["builds"]}
