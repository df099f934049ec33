import pytest

from fi_compat import FiCompatError
from fi_compat.versions import NEWEST
from tests.rig.known_gaps import GAPS
from tests.rig.releases import Unavailable


def pytest_collection_modifyitems(config, items):
    version, level = (config.getoption(name) for name in ("--flashinfer", "--level"))
    for item in items:
        for gap in GAPS:
            if "rig" in item.fixturenames and gap.covers(item.name, version, level):
                refusal = pytest.RaisesExc(FiCompatError, match=gap.refusal)
                item.add_marker(pytest.mark.xfail(reason=gap.reason, raises=refusal, strict=True))


@pytest.fixture(scope="session")
def rig(request, in_ci):
    from tests.rig import seams

    version, level = (request.config.getoption(name) for name in ("--flashinfer", "--level"))
    try:
        return seams.install(version, level)
    except Unavailable as reason:
        if in_ci and level == "launcher":
            pytest.fail(str(reason))
        pytest.skip(str(reason))


@pytest.fixture(autouse=True)
def _no_self_check(monkeypatch):
    """The tests ask the oracle themselves, and a fallback would hide what they look for."""
    monkeypatch.setenv("FI_COMPAT_SELF_CHECK", "0")


@pytest.fixture
def computing_rig(rig):
    if not rig.computes:
        pytest.skip("no kernel runs at the launcher level")
    return rig


@pytest.fixture
def sampled_rig(computing_rig):
    """For tests of our own code, which a few builds exercise as well as all of them."""
    if computing_rig.level == "python" and computing_rig.version not in ("0.4.1", str(NEWEST)):
        pytest.skip("run on the oldest and the newest build")
    return computing_rig


@pytest.fixture
def gemms(rig):
    """A record of each GEMM that the launcher starts."""
    from tests.rig import descriptors
    from tests.rig.native.headers import has_kernel_table

    if rig.level != "launcher" or not has_kernel_table(rig.version):
        pytest.skip("needs the launcher level, and the release's kernel table")
    with descriptors.recording(rig) as recorded:
        yield recorded


@pytest.fixture
def tuner(rig):
    from flashinfer.autotuner import AutoTuner

    yield AutoTuner.get()
    AutoTuner.get().clear_cache()
