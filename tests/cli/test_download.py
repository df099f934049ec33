"""Versions are downloaded by the real pip, from an index that these tests serve on loopback."""

import base64
import hashlib
import http.server
import json
import os
import shutil
import socket
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from packaging.version import Version

from fi_compat.cli.sources import download
from fi_compat.probing import files
from tests.builds import copy_of

WHEEL = "flashinfer_python-0.6.3-py3-none-any.whl"
SECRET = "s3cret-token"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    archive = shutil.make_archive(folder / "wheel", "zip", copy_of("0.6.3", folder / "in"))
    return Path(archive).read_bytes()


class Index(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, urlsplit(self.path).path.rpartition("/")[2]
        login = base64.b64encode(f"user:{SECRET}".encode()).decode()
        if server.private and self.headers["Authorization"] != f"Basic {login}":
            return self.answer(b"", status=401)
        if name:
            return server.send(self, server.files[name])
        links = (
            f'<a href="/{name}#sha256={hashlib.sha256(data).hexdigest()}">{name}</a>'
            for name, data in server.files.items()
        )
        self.answer("".join(links).encode())

    def answer(self, data, status=200, length=True):
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        if length:
            self.send_header("Content-Length", len(data) if length is True else length)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def index(wheel, monkeypatch):
    for name in os.environ:
        if name.startswith("PIP_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.files, server.private, server.send = {WHEEL: wheel}, False, Index.answer
        server.host = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_RETRIES", "0")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://user:{SECRET}@{server.host}/{SECRET}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def report(cli):
    def run(source):
        status, out, err = cli("report", "--flashinfer", source, "--gpu", "b200", "--json")
        assert SECRET not in out + err
        return status, out and json.loads(out)["flashinfer"]["version"], err

    return run


def cached():
    return sorted(path.name for path in download.cache().rglob("*"))


def test_a_private_index_is_asked_once_and_a_damaged_entry_again(index, report):
    index.private = True
    status, version, err = report("v0.6.3")
    assert (status, version, cached()) == (0, "0.6.3", ["flashinfer_python-0.6.3.whl"])
    assert err.startswith("Downloading flashinfer-python 0.6.3")
    assert err.endswith("100%\n")

    served, index.files = index.files, {}
    assert report("0.6.3.0") == (0, "0.6.3", "")

    index.files = served
    os.truncate(download.cache() / cached()[0], 1000)
    assert report("0.6.3")[:2] == (0, "0.6.3")


def test_an_sdist_is_read_and_never_run(index, report, tmp_path, monkeypatch):
    top, mark = copy_of("0.4.1", tmp_path / "flashinfer_python-0.4.1"), tmp_path / "mark"
    for name in ("setup.py", "backend.py"):
        (top / name).write_text(f"open({str(mark)!r}, 'w')")
    (top / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    sdist = Path(shutil.make_archive(top, "gztar", tmp_path, top.name))
    index.files[sdist.name] = sdist.read_bytes()
    monkeypatch.setenv("PIP_ONLY_BINARY", ":all:")
    assert report("0.4.1")[:2] == (0, "0.4.1")
    assert not mark.exists()
    assert cached() == [sdist.name]


def test_pip_s_own_file_names_the_indexes_and_the_proxy(
    index, report, closed_port, tmp_path, monkeypatch
):
    """Only the proxy can deliver: nothing listens where the index is said to be."""
    index.files |= {WHEEL.replace("0.6.3", "0.7.0rc1"): b"", WHEEL.replace("0.6.3", "0.6.2"): b""}
    (tmp_path / "pip.conf").write_text(
        f"[global]\nindex-url = {tmp_path.as_uri()}\nproxy = http://{index.host}\n"
        f"extra-index-url = http://127.0.0.1:{closed_port}/simple\n"
    )
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    # The machine's own pip.conf is read too, and may name a folder of wheels.
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert report("latest")[:2] == (0, "0.6.3")


def test_a_folder_of_wheels_serves_when_the_index_is_down(
    index, report, wheel, closed_port, tmp_path, monkeypatch
):
    (tmp_path / WHEEL).write_bytes(wheel)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{closed_port}")
    assert report("0.6.3")[:2] == (0, "0.6.3")


SPOILT = {
    "broke off": lambda to, data: to.answer(data[:5000], length=len(data)),
    "does not match the index's hash": lambda to, data: to.answer(data[:5000], length=None),
    "over the limit of 2048 MiB": lambda to, data: to.answer(b"", length=2**31 + 1),
    "HTTP 403": lambda to, data: to.answer(b"", status=403),
}


def assert_refused(result, message):
    status, out, err = result
    (line,) = (line for line in err.splitlines() if not line.startswith("Downloading"))
    assert (status, out, cached()) == (2, "", [])
    assert message in line


@pytest.mark.parametrize("message", SPOILT)
def test_a_spoilt_download_leaves_nothing(index, report, message):
    index.send = SPOILT[message]
    assert_refused(report("0.6.3"), message)


def test_the_limit_holds_when_no_size_is_announced(index, report, monkeypatch):
    index.send = lambda to, data: to.answer(data, length=None)
    monkeypatch.setattr(files, "MAX_ARCHIVE_BYTES", 5000)
    assert_refused(report("0.6.3"), "over the limit")


def test_a_published_file_that_is_no_archive_is_not_kept(index, report):
    index.files[WHEEL] = b"<html>Sign in</html>"
    assert_refused(report("0.6.3"), "The download of flashinfer-python 0.6.3 cannot be read")


def test_an_unreachable_index(index, report, closed_port, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://user:{SECRET}@127.0.0.1:{closed_port}/{SECRET}")
    assert_refused(report("0.6.3"), f"(127.0.0.1:{closed_port}: no connection)")


def test_missing_credentials_are_not_asked_for(index, report, monkeypatch):
    index.private = True
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{index.host}")
    assert_refused(report("0.6.3"), "asks for credentials")


def test_an_unpublished_version_is_not_guessed(index, report):
    assert_refused(report("0.6.3.dev20260101"), "Did you mean 0.6.3?")


@pytest.mark.parametrize(
    ("asked", "nearest"),
    [("0.6.30", "0.6.18"), ("0.6.4", "0.6.3"), ("0.8", "0.7.8"), ("0.3", "0.6.3"), ("7", "0.7.8")],
)
def test_the_nearest_version(asked, nearest):
    published = map(Version, ("0.6.3", "0.6.3.post1", "0.6.18", "0.7.0", "0.7.8rc1", "0.7.8"))
    assert download._nearest(Version(asked), published) == Version(nearest)
