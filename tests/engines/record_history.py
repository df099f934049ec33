"""Writes fi_compat's record of the signatures that the matrix's engines use, in every release.

python -m tests.engines.record_history
The first run downloads every FlashInfer release since the oldest that is supported.
"""

import json
from pathlib import Path

from fi_compat.engines import engine, history, source
from fi_compat.engines.api import SourceApi
from tests.engines import wheels
from tests.rig.matrix import ENGINES
from tests.rig.releases import release
from tests.scripts.record_releases import published


def used():
    for pinned in ENGINES:
        (each,) = engine.at(wheels.python_of(pinned))
        for decision in each.decisions:
            yield from each.uses(decision)


def note(changes, version, value):
    if not changes or value != list(changes.values())[-1]:
        changes[version] = value


def main():
    uses, releases = list(used()), published()
    parameters = {name: {} for name in sorted({use.name for use in uses})}
    least_python = {name: {} for name in sorted({use.module for use in uses if use.module})}
    for version in releases:
        api = SourceApi(source.at("flashinfer", release(version)))
        for name, changes in parameters.items():
            found = api.parameters(name)
            note(changes, version, None if found is None else " ".join(found))
        for name, changes in least_python.items():
            note(changes, version, api.least_python(name))
    record = {"releases": releases, "parameters": parameters, "least_python": least_python}
    Path(history.__file__).with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
