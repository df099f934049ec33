"""A package index on loopback, which also serves as a proxy, and the means to download from it."""

import base64
import contextlib
import functools
import hashlib
import http.server
import json
import os
import re
import shutil
import tempfile
import threading
from pathlib import Path
from urllib.parse import urlsplit

from fi_compat.cli.sources import download
from tests.builds import copy_of

WHEEL = "flashinfer_python-0.6.3-py3-none-any.whl"
SECRET = "s3cret-token"


@functools.cache
def wheel():
    with tempfile.TemporaryDirectory() as scratch:
        source = copy_of("0.6.3", Path(scratch, "in"))
        return Path(shutil.make_archive(Path(scratch, "wheel"), "zip", source)).read_bytes()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, urlsplit(self.path).path.rpartition("/")[2]
        server.requests.append(self.path)
        if server.login:
            expected = f"Basic {base64.b64encode(server.login.encode()).decode()}"
            if self.headers["Authorization"] != expected:
                return self.answer(b"", status=401)
        if name:
            return server.send(self, server.files[name])
        server.send_listing(self)

    def do_CONNECT(self):
        """Open a tunnel, and play the server at its far end."""
        self.answer(b"", length=False)
        with (
            contextlib.suppress(OSError),  # The client may refuse the certificate.
            self.server.tunnel_tls.wrap_socket(self.connection, server_side=True) as tunnel,
        ):
            Handler(tunnel, self.client_address, self.server)

    def list_as_html(self):
        links = (
            f'<a href="{name}#sha256={hashlib.sha256(data).hexdigest()}">{name}</a>'
            for name, data in self.server.files.items()
        )
        self.answer("".join(links).encode())

    def list_as_json(self, facts):
        """`facts` maps a file's name to further fields of its entry."""
        entries = [
            {"filename": name, "url": name, "hashes": {"sha256": hashlib.sha256(data).hexdigest()}}
            | facts.get(name, {})
            for name, data in self.server.files.items()
        ]
        kind = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
        self.answer(json.dumps({"files": entries}).encode(), headers=kind)

    def answer(self, data, status=200, length=True, headers=()):
        self.send_response(status)
        for name, value in ({"Content-Type": "text/html"} | dict(headers)).items():
            self.send_header(name, value)
        if length:
            self.send_header("Content-Length", len(data) if length is True else length)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(tls=None):
    """Yield a server that publishes one wheel. Tests change its attributes as it runs."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.files, server.login, server.requests = {WHEEL: wheel()}, None, []
        server.send, server.send_listing = Handler.answer, Handler.list_as_html
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def as_the_only_index(monkeypatch, home):
    """Yield a server, with this user's own settings hidden and pip's pointed at it."""
    for name in {"NETRC", *os.environ}:
        if re.search("^(PIP_|SSL_CERT_|NETRC|XDG_CONFIG)|(_PROXY|_CA_BUNDLE)$", name.upper()):
            monkeypatch.setenv(name, "")  # So that one that is set later is removed again.
            monkeypatch.delenv(name)
    with serving() as server:
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_RETRIES", "0")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://user:{SECRET}@{server.host}/{SECRET}")
        yield server


def report(cli, source="0.6.3"):
    """Return the exit status, the version that was read, and stderr."""
    status, out, err = cli("report", "--flashinfer", source, "--gpu", "b200", "--json")
    assert SECRET not in out + err
    return status, out and json.loads(out)["flashinfer"]["version"], err


def cached():
    return sorted(path.name for path in download.cache().rglob("*"))


def assert_served(result, version="0.6.3"):
    assert result[:2] == (0, version), result[2]


def assert_refused(result, message):
    status, out, err = result
    (line,) = (line for line in err.splitlines() if not line.startswith("Downloading"))
    assert (status, out, cached()) == (2, "", []), err
    assert message in line, line
