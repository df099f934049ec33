"""Writes fi_compat's record of what the probe finds in every published FlashInfer release.

python -m tests.scripts.record_releases
The first run downloads every release since the oldest that is supported.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

from fi_compat.features import probe
from fi_compat.probing import records
from fi_compat.versions import OLDEST
from tests.rig import releases

STALE = "the packaged record is out of date: run `python -m tests.scripts.record_releases`"


def published(*options):
    command = sys.executable, "-m", "pip", "index", "versions", "--ignore-requires-python"
    printed = subprocess.check_output([*command, *options, "flashinfer-python"], text=True)
    listed = re.search(r"Available versions: (.*)", printed)[1].split(", ")
    return [str(each) for each in sorted(map(Version, listed)) if each >= OLDEST]


def as_published(version):
    """The unpacked wheel, or the sdist itself, since the rig unpacks one without its metadata."""

    def fill(folder):
        with releases.downloaded(f"flashinfer-python=={version}") as path:
            shutil.copy(path, folder)

    unpacked = releases.release(version)
    if any(unpacked.glob("*.dist-info")):
        return unpacked
    return next(releases.cached(f"sdists/{version}", fill).iterdir())


def record_of(path):
    return probe(path).to_dict() | {"location": None}


def stale_fields(version, path):
    """Compared as text, since the order of a table's keys shows in the JSON output."""
    recorded = records.by_version().get(Version(version), {})
    found = record_of(path)
    return [name for name in found if json.dumps(found[name]) != json.dumps(recorded.get(name))]


def main():
    entries, previous = [], {}
    for version in published():
        record = record_of(as_published(version))
        assert (record["version"], record["problems"]) == (version, []), record
        lines = {
            name: f'"{name}":{json.dumps(value, separators=(",", ":"))}'
            for name, value in record.items()
        }
        changed = [line for name, line in lines.items() if line != previous.get(name)]
        entries.append("{\n" + ",\n".join(changed) + "\n}")
        previous = lines
    Path(records.__file__).with_suffix(".json").write_text(f"[{','.join(entries)}]\n")


if __name__ == "__main__":
    main()
