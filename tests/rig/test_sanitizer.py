"""A sample of the cases under compute-sanitizer, which sees faults that happen to be harmless."""

import pytest

from tests.scripts.sanitizer import assert_clean


@pytest.mark.parametrize("tool", ["memcheck", "initcheck"])
def test_clean(rig, tool, request):
    if rig.level != "hopper":
        pytest.skip("needs a GPU")
    assert_clean(tool, rig.version, request.config.getoption("--random-cases"))
