"""Keeps what the probe found in each published release, since reading an archive takes a while."""

import contextlib
import functools
import hashlib
import json
from pathlib import Path

from packaging.version import Version

from fi_compat import features
from fi_compat.cli.sources import download, saved
from fi_compat.errors import InputError
from fi_compat.features import Features


def release(version: str) -> Features:
    path = download.cache() / "probed" / f"{version}-{_probe_digest()}.json"
    with contextlib.suppress(InputError):  # Absent, or cut short.
        return saved.load(path)
    build = features.probe(download.release(Version(version)))
    report = {"schema": saved.SCHEMA, "flashinfer": build.to_dict(), "problems": build.problems}
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report))
    return build


@functools.cache
def _probe_digest() -> str:
    """What another fi_compat found is not taken over."""
    own = Path(features.__file__)
    sources = own, *sorted(own.with_name("probing").glob("*.py"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()[:16]
