"""What the probe found in each published release, so that none has to be downloaded.

`python -m tests.scripts.record_releases` writes records.json from the releases themselves. It holds
the oldest release in full, and for each later one the fields that differ from the one before it.
"""

import functools
import json
from importlib import resources
from typing import Any

from packaging.version import Version


@functools.cache
def by_version() -> dict[Version, dict[str, Any]]:
    """The fields of `Features`, for the oldest release first."""
    text = resources.files(__package__).joinpath("records.json").read_bytes()
    records, fields = {}, dict[str, Any]()
    for changes in json.loads(text):
        fields = fields | changes
        records[Version(fields["version"])] = fields
    return records
