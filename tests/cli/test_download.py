"""Which file of an index is chosen, and how it comes into the cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from fi_compat.cli.sources import download
from fi_compat.probing import files
from tests.builds import copy_of
from tests.cli.local_index import (
    SECRET,
    WHEEL,
    as_the_only_index,
    assert_refused,
    assert_served,
    cached,
    report,
    wheel,
)

NEWER = WHEEL.replace("0.6.3", "0.6.6")


@pytest.fixture
def index(monkeypatch, tmp_path):
    with as_the_only_index(monkeypatch, tmp_path) as server:
        yield server


def test_a_private_index_is_asked_once_and_a_damaged_entry_again(index, cli):
    index.login = f"user:{SECRET}"
    status, version, err = report(cli, "v0.6.3")
    assert (status, version, cached()) == (0, "0.6.3", ["flashinfer_python-0.6.3.whl"])
    assert err.startswith("Downloading flashinfer-python 0.6.3")
    assert err.endswith("100%\n")

    served, index.files = index.files, {}
    assert report(cli, "0.6.3.0") == (0, "0.6.3", "")

    index.files = served
    os.truncate(download.cache() / cached()[0], 1000)
    assert_served(report(cli))


def test_an_sdist_is_read_and_never_run(index, cli, tmp_path, monkeypatch):
    top, mark = copy_of("0.4.1", tmp_path / "flashinfer_python-0.4.1"), tmp_path / "mark"
    for name in ("setup.py", "backend.py"):
        (top / name).write_text(f"open({str(mark)!r}, 'w')")
    (top / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    sdist = Path(shutil.make_archive(top, "gztar", tmp_path, top.name))
    index.files[sdist.name] = sdist.read_bytes()
    # Some servers label every .gz file so. The hash is that of the packed bytes.
    index.send = lambda to, data: to.answer(data, headers={"Content-Encoding": "gzip"})
    monkeypatch.setenv("PIP_ONLY_BINARY", ":all:")
    assert_served(report(cli, "0.4.1"), "0.4.1")
    assert not mark.exists()
    assert cached() == [sdist.name]


def test_a_wheel_comes_before_an_sdist(index, cli, monkeypatch):
    index.files = {"flashinfer_python-0.6.3.tar.gz": b"", **index.files}
    monkeypatch.setenv("PIP_NO_BINARY", ":all:")
    assert_served(report(cli))


def test_a_yanked_release_is_not_the_latest_but_can_be_named(index, cli):
    index.files[NEWER] = wheel()
    index.send_listing = lambda to: to.list_as_json({NEWER: {"yanked": True}})
    assert "Downloading flashinfer-python 0.6.3" in report(cli, "latest")[2]
    assert_served(report(cli, "0.6.6"))


def test_a_candidate_is_not_the_latest_but_can_be_named(index, cli, monkeypatch):
    index.files[WHEEL.replace("0.6.3", "0.7.0rc1")] = wheel()
    monkeypatch.setenv("PIP_PRE", "1")
    assert "Downloading flashinfer-python 0.6.3" in report(cli, "latest")[2]
    assert_served(report(cli, "0.7.0rc1"))


def test_a_release_for_another_python_is_read(index, cli):
    index.send_listing = lambda to: to.list_as_json({WHEEL: {"requires-python": ">=4"}})
    assert_served(report(cli))


def test_a_wheel_for_another_platform_is_passed_over(index, cli):
    index.files[NEWER.replace("py3-none-any", "cp27-cp27m-win32")] = b""
    assert_served(report(cli, "latest"))


def test_a_hash_in_a_json_listing_is_checked(index, cli):
    hashes = {"unheard-of": "0", "sha512": "0" * 128}
    index.send_listing = lambda to: to.list_as_json({WHEEL: {"hashes": hashes}})
    assert_refused(report(cli), "does not match the index's hash")


SPOILT = {
    "broke off": lambda to, data: to.answer(data[:5000], length=len(data)),
    "does not match the index's hash": lambda to, data: to.answer(data[:5000], length=None),
    "over the limit of 2048 MiB": lambda to, data: to.answer(b"", length=2**31 + 1),
    "HTTP 403": lambda to, data: to.answer(b"", status=403),
    "HTTP 404": lambda to, data: to.answer(b"", status=404),
    "no connection": lambda to, data: None,
}


@pytest.mark.parametrize("message", SPOILT)
def test_a_spoilt_download_leaves_nothing(index, cli, message):
    index.send = SPOILT[message]
    assert_refused(report(cli), message)


def test_the_limit_holds_when_no_size_is_announced(index, cli, monkeypatch):
    index.send = lambda to, data: to.answer(data, length=None)
    monkeypatch.setattr(files, "MAX_ARCHIVE_BYTES", 5000)
    assert_refused(report(cli), "over the limit")


def test_a_published_file_that_is_no_archive_is_not_kept(index, cli):
    index.files[WHEEL] = b"<html>Sign in</html>"
    assert_refused(report(cli), "The download of flashinfer-python 0.6.3 cannot be read")


def test_a_cache_that_cannot_be_written(index, cli):
    download.cache().write_text("")
    assert_refused(report(cli), "Set FI_COMPAT_CACHE")


def run_in_a_new_process():
    """Return stderr, which has Python's list of imports and whatever a library logs."""
    command = ["-X", "importtime", "-m", "fi_compat", "report", "--flashinfer", "0.6.3"]
    return subprocess.run(
        [sys.executable, *command, "--gpu", "b200"], capture_output=True, text=True
    ).stderr


def test_only_a_download_imports_unearth(index):
    downloading, from_the_cache = run_in_a_new_process(), run_in_a_new_process()
    assert "unearth" in downloading
    assert "fi_compat.cli.sources.download" in from_the_cache
    assert "unearth" not in from_the_cache
    assert "httpx2" not in from_the_cache


def test_no_library_logs_an_address(index):
    index.send_listing = lambda to: to.answer(b"", status=404)
    err = run_in_a_new_process()
    assert "finds no release" in err
    assert SECRET not in err


def test_an_unpublished_version_is_not_guessed(index, cli):
    assert_refused(report(cli, "0.6.3.dev20260101"), "Did you mean 0.6.3?")


@pytest.mark.parametrize(
    ("asked", "nearest"),
    [("0.6.30", "0.6.18"), ("0.6.4", "0.6.3"), ("0.8", "0.7.8"), ("0.3", "0.6.3"), ("7", "0.7.8")],
)
def test_the_nearest_version(asked, nearest):
    published = map(Version, ("0.6.3", "0.6.3.post1", "0.6.18", "0.7.0", "0.7.8rc1", "0.7.8"))
    assert download._nearest(Version(asked), published) == Version(nearest)
