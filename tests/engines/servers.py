"""Starts an engine's real server on loopback, asks it over HTTP, and stops it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import psutil
import torch

from tests.engines import tapes

_PATIENCE_SECONDS = 600
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Failed(Exception):
    """The server ended, or answered with an error."""


class Server:
    def __init__(self, process, port, folder):
        self._process, self._port, self._folder = process, port, folder

    @property
    def log(self):
        return (self._folder / "server.log").read_text(errors="replace")

    def ask(self, path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        address = f"http://127.0.0.1:{self._port}{path}"
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(address, data, headers)
        try:
            with _opener.open(request, timeout=_PATIENCE_SECONDS) as response:
                return json.loads(response.read() or "null")
        except OSError as error:
            raise Failed(f"{path}: {error}") from error

    def wait_until_healthy(self):
        def is_healthy():
            with contextlib.suppress(Failed):
                return self.ask("/health") or True

        self._wait_until(is_healthy, 0.5)

    def take_tapes(self):
        """Return what the MoE blocks have seen since the last call, and the rig's counters."""
        asked = self._folder / tapes.ASKED
        asked.touch()
        self._wait_until(lambda: not asked.exists(), 0.05)
        return torch.load(self._folder / tapes.WRITTEN)

    def listening_on(self):
        first = psutil.Process(self._process.pid)
        family = first, *first.children(recursive=True)
        sockets = (each for process in family for each in process.net_connections())
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    def _wait_until(self, condition, step):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if self._process.poll() is not None:
                raise Failed(f"the server ended with status {self._process.returncode}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the server hangs: no answer in {_PATIENCE_SECONDS} s")
            time.sleep(step)


@contextlib.contextmanager
def running(launcher, arguments, environment, folder):
    """`launcher` is the module of this package that starts the engine's own command line."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", f"tests.engines.{launcher}", *map(str, arguments)]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=environment | {"RIG_FOLDER": str(folder)},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    server = Server(process, port, folder)
    try:
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(server.log)
