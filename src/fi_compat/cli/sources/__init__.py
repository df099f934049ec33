"""Turns what a user names as a FlashInfer build into its `Features`."""

import os
import re
from pathlib import Path

from packaging.version import Version

from fi_compat.cli.sources import download, saved
from fi_compat.errors import InputError, suggestion
from fi_compat.features import Features, probe, recorded
from fi_compat.probing.identity import parse_version

KINDS = "a version, `latest`, `installed`, a wheel, an sdist, a folder or a saved JSON report"
_REQUIREMENT = re.compile(r"(flashinfer([-_]python)?)?==")


def load(source: str | None) -> Features:
    """A path that exists comes before any other reading. None is the installed build."""
    if source is None:
        return probe()
    if source and os.path.lexists(os.path.expanduser(source)):
        path = Path(source).expanduser()
        return saved.load(path) if saved.is_report(path) else probe(path)
    if source == "installed":
        return probe()
    is_path = os.sep in source or source.endswith((".whl", ".gz", ".zip", ".json"))
    version = None if is_path else parse_version(_REQUIREMENT.sub("", source))
    if version:
        return release(version)
    if source == "latest":
        return probe(download.release(None))
    guess = suggestion(source, ("latest", "installed"))
    raise InputError(f"{source!r} does not exist, and is not a version.{guess} Name {KINDS}.")


def release(version: Version) -> Features:
    """Only a version that is not on record is downloaded."""
    return recorded(version) or probe(download.release(version))
