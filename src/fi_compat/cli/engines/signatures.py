"""Finds the signatures of a build that the command line has been given."""

from pathlib import Path

from packaging.version import Version

from fi_compat import features, versions
from fi_compat.cli.sources import download
from fi_compat.engines import history, source
from fi_compat.engines.api import Api, Parameters, Python, SourceApi
from fi_compat.features import Features


def of(build: Features) -> Api | None:
    """Its own source, if that is at hand. Otherwise the record of a published release."""
    location = Path(build.location or "")
    is_recorded = build.kind in ("release", "post") and build.version in history.releases()
    if (
        is_recorded
        and build.location is None
        and not versions.precedes(build, download.FIRST_WHEEL)
    ):
        return history.RecordedApi(build.version or "", _OnFirstUse(Version(build.version or "")))
    # A saved report names a place on its own machine, where this one may have another build.
    is_at_hand = build is features.probe() or (
        location.is_absolute() and location.exists() and _is_at(build, location)
    )
    if is_at_hand and (found := source.at("flashinfer", location)):
        return SourceApi(found)
    return history.RecordedApi(build.version or "") if is_recorded else None


def _is_at(build: Features, location: Path) -> bool:
    try:
        there = features.probe(location)
    except ValueError:
        return False
    return (there.version, there.commit) == (build.version, build.commit)


class _OnFirstUse:
    """Downloads the wheel only if an engine uses a name that the record does not hold."""

    def __init__(self, version: Version) -> None:
        self._version = version
        self._api: Api | None = None

    def parameters(self, name: str) -> Parameters | None:
        return self._opened().parameters(name)

    def least_python(self, module: str) -> Python | None:
        return self._opened().least_python(module)

    def _opened(self) -> Api:
        if self._api is None:
            found = source.at("flashinfer", download.release(self._version))
            if found is None:
                raise history.NotRecorded(self._version)
            self._api = SourceApi(found)
        return self._api
