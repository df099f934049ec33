"""A package index on loopback, and the wheels to put on it."""

import base64
import contextlib
import hashlib
import http.server
import os
import re
import shutil
import tempfile
import threading
from pathlib import Path

from tests.support.builds import copy_of, stamped

SECRET = "s3cret-token"


def wheel(version):
    """The name and bytes of a wheel with 0.6.3's MoE source, which calls itself `version`."""
    with tempfile.TemporaryDirectory() as scratch:
        top = copy_of("0.6.3", Path(scratch, "in"), stamped(version))
        shutil.rmtree(next(top.glob("*.dist-info")))
        (info := top / f"flashinfer_python-{version}.dist-info").mkdir()
        (info / "WHEEL").write_text("Wheel-Version: 1.0\nTag: py3-none-any\n")
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: flashinfer-python\nVersion: {version}\n"
            "Requires-Python: >=3.99\nRequires-Dist: not-published\n"
        )
        data = Path(shutil.make_archive(Path(scratch, "wheel"), "zip", top)).read_bytes()
    return {f"flashinfer_python-{version}-py3-none-any.whl": data}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        server.requests.append(self.path)
        login = base64.b64encode(f"user:{SECRET}".encode()).decode()
        if self.headers["Authorization"] != f"Basic {login}":
            return self.answer(b"", status=401)
        if name:
            return server.send(self, server.files[name])
        links = (
            f'<a href="{name}#sha256={hashlib.sha256(data).hexdigest()}"'
            f"{' data-yanked=broken' * (name in server.yanked)}>{name}</a>"
            for name, data in server.files.items()
        )
        self.answer(f"<!DOCTYPE html>{''.join(links)}".encode(), server.status)

    def answer(self, data, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    """Yield an empty index that asks for a login. Tests change its attributes as it runs."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.yanked, server.requests = {}, {}, []
        server.status, server.send = 200, _Handler.answer
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://user:{SECRET}@{server.host}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def as_the_only_index(monkeypatch, home):
    """Yield an index, with this user's own settings hidden and pip's pointed at it."""
    for name in [*os.environ]:
        if re.search("^(PIP_|NETRC|XDG_)|_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    with serving() as server:
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_RETRIES", "0")
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        yield server
