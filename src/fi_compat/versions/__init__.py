"""The only code that imports FlashInfer or compares versions. Only `library` needs it installed."""

from packaging.version import Version

from fi_compat.features import Features
from fi_compat.probing.identity import parse_version

OLDEST = Version("0.4.1")
NEWEST = Version("0.7.8")
KNOWN = (
    *("0.4.1", "0.5.0", "0.5.2", "0.5.3", "0.6.0", "0.6.2", "0.6.3", "0.6.5", "0.6.6", "0.6.7"),
    *("0.6.8", "0.6.11", "0.6.12", "0.6.15", "0.6.18", "0.7.8"),
)
"""The releases that fi_compat is tested on."""


def release_of(features: Features) -> Version | None:
    """The release that a build is or follows: nightly 0.4.1.dev20251027 came after 0.4.1."""
    version = parse_version(features.version or "")
    return version and Version(version.base_version)


def is_newer(features: Features) -> bool:
    """Is this build newer than every one that we have read?"""
    version = parse_version(features.version or "")
    if version is None:
        return False
    release = Version(version.base_version)
    return release > NEWEST or (
        release == NEWEST and (version.is_devrelease or version.is_postrelease)
    )


def is_older(features: Features) -> bool:
    release = release_of(features)
    # FlashInfer calls itself 0.0.0+unknown when it is built without a version.
    return release is not None and Version("0.0.0") < release < OLDEST


def precedes(features: Features, release: str) -> bool:
    own = release_of(features)
    return own is not None and own < Version(release)
