"""Finds the signatures of a build that the command line has been given."""

from pathlib import Path

from fi_compat import features
from fi_compat.cli.sources import download
from fi_compat.engines import history, source
from fi_compat.engines.api import Api, Parameters, Python, SourceApi
from fi_compat.features import Features


def of(build: Features) -> Api | None:
    """Its own source, if that is at hand. For a published release the record is quicker."""
    location = Path(build.location or "")
    is_recorded = build.kind in ("release", "post") and build.version in history.releases()
    if is_recorded and location.is_relative_to(download.cache().absolute()) and location.exists():
        return history.RecordedApi(build.version or "", _OnFirstUse(location))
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
    """Opening an archive can take seconds, and the record seldom leaves anything to look up."""

    def __init__(self, archive: Path) -> None:
        self._archive = archive
        self._api: Api | None = None

    def parameters(self, name: str) -> Parameters | None:
        return self._opened().parameters(name)

    def least_python(self, module: str) -> Python | None:
        return self._opened().least_python(module)

    def _opened(self) -> Api:
        if self._api is None:
            found = source.at("flashinfer", self._archive)
            if found is None:
                raise history.NotRecorded(self._archive)
            self._api = SourceApi(found)
        return self._api
