"""The signatures that engines use, in each published FlashInfer release.

`python -m tests.engines.record_history` writes history.json from the releases' own source. It holds
each name's parameters in the first release, and in each release that changed them.
"""

import functools
import json
from importlib import resources
from typing import Any

from fi_compat.engines.api import Api, Parameters, Python


class NotRecorded(LookupError):
    """An engine that is newer than the record may use other names."""


@functools.cache
def _record() -> dict[str, Any]:
    record: dict[str, Any] = json.loads(
        resources.files("fi_compat.engines").joinpath("history.json").read_bytes()
    )
    return record


def releases() -> list[str]:
    """The oldest first."""
    return list(_record()["releases"])


class RecordedApi:
    def __init__(self, release: str, otherwise: Api | None = None) -> None:
        """`otherwise` answers for what is not recorded."""
        known = releases()
        self._so_far = set(known[: known.index(release) + 1])
        self._otherwise = otherwise

    def parameters(self, name: str) -> Parameters | None:
        if name not in _record()["parameters"]:
            return self._other(name).parameters(name)
        text = self._latest(_record()["parameters"][name])
        return None if text is None else tuple(text.split())

    def least_python(self, module: str) -> Python | None:
        if module not in _record()["least_python"]:
            return self._other(module).least_python(module)
        least = self._latest(_record()["least_python"][module])
        return None if least is None else (least[0], least[1])

    def _latest(self, changes: dict[str, Any]) -> Any:
        return [value for release, value in changes.items() if release in self._so_far][-1]

    def _other(self, name: str) -> Api:
        if self._otherwise is None:
            raise NotRecorded(name)
        return self._otherwise
