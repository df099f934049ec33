"""A version that is not on record: the real pip, against an index on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fi_compat.cli.sources import download
from tests.cli.local_index import SECRET, as_the_only_index, serving, wheel

VERSION = "0.6.90"
REPORT = "report", "--gpu", "b200", "--model", "qwen3-30b-a3b", "--json", "--flashinfer"


@pytest.fixture
def index(monkeypatch, tmp_path):
    with as_the_only_index(monkeypatch, tmp_path) as server:
        server.files |= wheel(VERSION)
        yield server


@pytest.fixture
def read(cli):
    """Return the version of the build that `report` has read."""

    def run(source=VERSION):
        status, out, err = cli(*REPORT, source)
        assert status == 0, err
        assert SECRET not in out + err
        return json.loads(out)["flashinfer"]["version"]

    return run


@pytest.fixture
def refusal(cli):
    """Return the one line of the error, which leaves nothing in the cache."""

    def run(source=VERSION):
        status, out, err = cli(*REPORT, source)
        (line,) = (line for line in err.splitlines() if not line.startswith("Downloading"))
        assert (status, out, cached()) == (2, "", []), err
        assert SECRET not in err
        return line

    return run


def cached():
    return sorted(path.name for path in download.cache().rglob("*"))


def test_a_wheel_is_downloaded_once_and_a_damaged_one_again(index, read):
    assert (read(f"v{VERSION}"), cached()) == (VERSION, [f"flashinfer_python-{VERSION}.whl"])
    index.requests.clear()
    assert (read(f"{VERSION}.0"), index.requests) == (VERSION, [])
    os.truncate(download.cache() / cached()[0], 1000)
    assert read() == VERSION


def test_several_processes_share_one_cache(index):
    command = sys.executable, "-m", "fi_compat", *REPORT, VERSION
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (each.communicate()[0] for each in running)
    assert [each.returncode for each in running] == [0, 0]
    assert (first, cached()) == (second, [f"flashinfer_python-{VERSION}.whl"])


def test_nothing_is_built_or_run_whatever_pip_is_set_to(index, refusal, tmp_path, monkeypatch):
    top, mark = tmp_path / "flashinfer_python-0.3.1", tmp_path / "mark"
    top.mkdir()
    for script in (top / "backend.py", tmp_path / "pip.py"):
        script.write_text(f"open({str(mark)!r}, 'w')")
    (top / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    sdist = Path(shutil.make_archive(top, "gztar", tmp_path, top.name))
    index.files[sdist.name] = sdist.read_bytes()
    (tmp_path / "more.txt").write_text(str(top))
    monkeypatch.setenv("PIP_REQUIREMENT", str(tmp_path / "more.txt"))
    monkeypatch.setenv("PIP_NO_BINARY", ":all:")
    monkeypatch.chdir(tmp_path)
    assert "published only as source" in refusal("0.3.1")
    assert not mark.exists()


def test_latest_is_the_newest_final_release(index, read, tmp_path, monkeypatch):
    index.yanked = wheel("0.6.91")
    index.files |= wheel("0.6.89") | index.yanked | wheel("0.6.92rc1")
    (tmp_path / "pins.txt").write_text("flashinfer-python==0.6.89")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "pins.txt"))
    for name in ("PIP_PRE", "PIP_REQUIRE_HASHES"):
        monkeypatch.setenv(name, "1")
    assert [*map(read, ("latest", "0.6.91", "0.6.92rc1"))] == [VERSION, "0.6.91", "0.6.92rc1"]


def test_latest_needs_every_index_and_a_version_only_one(index, read, refusal, monkeypatch):
    monkeypatch.setenv("PIP_QUIET", "3")
    with serving() as other:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"http://{other.host}/{SECRET}")
        assert f"{other.host} answers HTTP 401" in refusal("latest")
        assert read() == VERSION
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", other.url)
        other.status = 404  # It has answered: it has no such project.
        assert read("latest") == VERSION


def test_a_nightly_comes_from_another_index(index, read, refusal, monkeypatch):
    assert "add its index to PIP_EXTRA_INDEX_URL" in refusal(f"{VERSION}.dev20260101")
    with serving() as other:
        other.files |= wheel(f"{VERSION}.dev20260101")
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", other.url)
        assert read(f"nightly-v{VERSION}-20260101") == f"{VERSION}.dev20260101"


def test_a_login_from_a_keyring(index, read, tmp_path, monkeypatch):
    (tmp_path / "keyring.py").write_text(f"def get_password(url, name): return {SECRET!r}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://user@{index.host}/simple")
    assert read() == VERSION


def test_an_unpublished_version_is_not_guessed(index, refusal):
    index.files |= wheel("0.6.89")
    assert f"no index has it, and the newest is {VERSION}." in refusal("0.6.95")


def test_an_index_that_is_down_is_not_taken_for_a_missing_version(index, refusal):
    index.status = 503
    assert f"{index.host} answers HTTP 503" in refusal()
    index.shutdown()
    index.server_close()
    assert f"{index.host} cannot be reached" in refusal()


@pytest.mark.parametrize(
    ("message", "send"),
    [
        ("DO NOT MATCH THE HASHES", lambda to, data: to.answer(data[:5000])),
        ("403", lambda to, data: to.answer(b"", status=403)),
    ],
)
def test_a_spoilt_download_leaves_nothing(index, refusal, message, send):
    index.send = send
    assert message in refusal()


def test_a_line_of_a_broken_pip_conf_is_not_shown(index, refusal, tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(f"password {SECRET}")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert "Configuration file could not be loaded" in refusal()


def test_a_cache_that_cannot_be_written(index, refusal):
    download.cache().write_text("")
    assert "Set FI_COMPAT_CACHE" in refusal()
