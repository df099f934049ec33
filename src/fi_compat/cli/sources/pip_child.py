"""Lists and streams FlashInfer's published files with pip's own finder and session.

`pip download` would run an sdist's build backend. This stops short of that, and still has all of
the user's configuration: indexes, find-links, certificates, proxy and credentials. pip has no
public interface for it, so it runs as a script, in a process of its own, and imports nothing of
ours. It writes a line of JSON that lists the files, reads the number of one, and writes a line
of JSON and that file's bytes.

No address leaves this process, and no text of pip's: either may hold a password or a token.
"""

import importlib
import importlib.util
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol, cast
from urllib.parse import urlsplit

# Nothing is built or installed, so a preference for wheels or for sdists does not apply.
_ARGUMENTS = ["--no-cache-dir", "--only-binary=:none:", "--no-binary=:none:"]
_CHUNK_BYTES = 2**18


class _Link(Protocol):
    url_without_fragment: str
    is_wheel: bool
    is_yanked: bool
    hash_name: str | None
    hash: str | None


class _Candidate(Protocol):
    version: object
    link: _Link


class _Finder(Protocol):
    def find_all_candidates(self, project: str) -> Sequence[_Candidate]: ...


class _Body(Protocol):
    def read(self, size: int) -> bytes: ...


class _Response(Protocol):
    status_code: int
    headers: dict[str, str]
    raw: _Body


class _Session(Protocol):
    request: Callable[..., _Response]

    def get(self, url: str, headers: dict[str, str], stream: bool) -> _Response: ...


class _Command(Protocol):
    def parse_args(self, arguments: list[str]) -> tuple[object, list[str]]: ...
    def _build_session(self, options: object) -> _Session: ...
    def _build_package_finder(
        self, options: object, session: _Session, ignore_requires_python: bool
    ) -> _Finder: ...


def _download_command() -> _Command:
    if importlib.util.find_spec("pip") is None:  # As in uv's environments. Python ships a wheel.
        bundled = Path(importlib.import_module("ensurepip").__path__[0], "_bundled")
        sys.path += map(str, bundled.glob("pip-*.whl"))
    commands = importlib.import_module("pip._internal.commands")
    return cast(_Command, commands.create_command("download"))


def _cause(error: Exception) -> str:
    kind = type(error).__name__
    causes = {
        "EOF": "it asks for credentials",
        "SSL": "its certificate was not accepted",
        "Proxy": "the proxy cannot be reached",
        "Timeout": "it timed out",
        "Retry": "it keeps answering with an error",
        "Connection": "no connection",
    }
    return next((text for part, text in causes.items() if part in kind), kind)


def _watch(session: _Session) -> list[str]:
    """Collect the requests that fail. pip skips those, as if the index had no such project."""
    failures: list[str] = []
    request = session.request

    def watched(method: str, url: str, **options: object) -> _Response:
        host = urlsplit(url).netloc.rpartition("@")[2]
        try:
            response = request(method, url, **options)
        except Exception as error:
            failures.append(f"{host}: {_cause(error)}")
            raise
        if host and response.status_code >= 400 and response.status_code != 404:
            failures.append(f"{host}: HTTP {response.status_code}")
        return response

    session.request = watched
    return failures


def _line(**fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _converse(project: str, questions: BinaryIO) -> Iterator[bytes]:
    try:
        command = _download_command()
    except ImportError:
        yield _line(error="this Python has no pip; install it")
        return
    try:
        options, _ = command.parse_args(_ARGUMENTS)
    except SystemExit:
        yield _line(error="pip rejects its configuration; see `pip config debug`")
        return
    session = command._build_session(options)
    failures = _watch(session)
    finder = command._build_package_finder(options, session, ignore_requires_python=True)
    try:
        found = finder.find_all_candidates(project)
    except Exception:
        if not failures:
            raise
        found = []
    files = [
        (str(version), link.is_wheel, link.is_yanked, link.hash_name, link.hash)
        for version, link in ((each.version, each.link) for each in found)
    ]
    yield _line(files=files, failures=failures)

    if choice := questions.readline():
        url = found[int(choice)].link.url_without_fragment
        response = session.get(url, headers={"Accept-Encoding": "identity"}, stream=True)
        if response.status_code != 200:
            yield _line(error=f"the index answers HTTP {response.status_code} for the file")
            return
        size = str(response.headers.get("Content-Length", ""))
        yield _line(size=int(size) if size.isdecimal() else None)
        try:
            yield from iter(lambda: response.raw.read(_CHUNK_BYTES), b"")
        except Exception:  # noqa: BLE001 (the exit status tells that the bytes are incomplete)
            sys.exit(1)


def _main() -> None:
    del sys.path[: not getattr(sys.flags, "safe_path", False)]  # This script's own folder.
    questions, answers = sys.stdin.buffer, sys.stdout.buffer
    logging.disable()
    with open(os.devnull, "r+") as sys.stdin:  # A prompt for a password ends at once.
        sys.stdout = sys.stderr
        try:
            for data in _converse(sys.argv[1], questions):
                answers.write(data)
                answers.flush()
        except Exception as error:  # noqa: BLE001
            answers.write(_line(error=f"pip failed ({_cause(error)})"))
            answers.flush()


if __name__ == "__main__":
    _main()
