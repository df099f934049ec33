"""The releases that the user's pip can see, through a conversation with `pip_child`."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from fi_compat.errors import InputError
from fi_compat.probing.identity import parse_version

PROJECT = "flashinfer-python"
BY_HAND = "or name a wheel, an sdist, a folder or a saved report"
_CHUNK_BYTES = 2**18


class File(NamedTuple):
    number: int
    version: Version
    is_wheel: bool
    is_yanked: bool
    hash_name: str | None
    hash: str | None


class Index:
    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdin is not None
        assert child.stdout is not None
        self._child, self._questions, self._answers = child, child.stdin, child.stdout
        listing = self._answer()
        self.failures: list[str] = list(dict.fromkeys(listing["failures"]))
        """One `host: cause` for each index that did not answer."""
        self.files = [
            File(number, version, *rest)
            for number, (text, *rest) in enumerate(listing["files"])
            if (version := parse_version(text))
        ]

    def _answer(self) -> dict[str, Any]:
        line = self._answers.readline()
        answer: dict[str, Any] = json.loads(line) if line else {"error": "pip ended early"}
        if "error" in answer:
            raise InputError(
                f"{PROJECT} cannot be downloaded: {answer['error']}. Mend that, {BY_HAND}."
            )
        return answer

    def open(self, file: File) -> tuple[int | None, Iterator[bytes]]:
        """Return the size that the index announces, and the bytes. Once per conversation."""
        self._questions.write(b"%d\n" % file.number)
        self._questions.flush()
        return self._answer()["size"], iter(lambda: self._answers.read(_CHUNK_BYTES), b"")

    def ended_well(self) -> bool:
        return self._child.wait() == 0


@contextlib.contextmanager
def connect() -> Iterator[Index]:
    command = [sys.executable, str(Path(__file__).with_name("pip_child.py")), PROJECT]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
        try:
            yield Index(child)
        finally:
            child.kill()
