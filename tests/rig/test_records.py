"""The packaged record of this release, beside what the probe finds in the release itself."""

import pytest
from packaging.version import Version

from tests.scripts.record_releases import STALE, as_published, stale_fields


def test_the_packaged_record_is_what_the_probe_finds(rig):
    if Version(rig.version).is_prerelease:
        pytest.skip("only final releases are recorded")
    assert not stale_fields(rig.version, as_published(rig.version)), STALE
