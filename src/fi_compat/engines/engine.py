"""One release of vLLM or SGLang: its source, and the table of its decisions."""

import re
from pathlib import Path

from fi_compat.engines import sglang, source, vllm
from fi_compat.engines.decision import Decision
from fi_compat.engines.source import Source
from fi_compat.engines.uses import Use

_TABLES = {"vllm": ("vLLM", vllm.DECISIONS), "sglang": ("SGLang", sglang.DECISIONS)}
NAMES = tuple(_TABLES)


class Engine:
    def __init__(self, code: Source) -> None:
        self.source, self.name = code, code.package
        self.version: str = code.metadata.get("Version", "of unknown version")
        title, self.decisions = _TABLES[self.name]
        self.title = f"{title} {self.version}"
        self._uses: dict[Decision, tuple[Use, ...]] = {}

    @property
    def pinned_flashinfer(self) -> str | None:
        requirements = "\n".join(self.source.metadata.get_all("Requires-Dist", ()))
        pin = re.search(r"(?m)^flashinfer[-_]python(?:\[\w+\])? *== *([\w.]+)", requirements)
        return pin[1] if pin else None

    def uses(self, decision: Decision) -> tuple[Use, ...]:
        if decision not in self._uses:
            self._uses[decision] = tuple(decision.uses(self.source))
        return self._uses[decision]


def installed(name: str) -> Engine | None:
    found = source.installed(name)
    return Engine(found) if found else None


def at(path: Path) -> list[Engine]:
    """A folder, such as a virtual environment, may hold both."""
    return [Engine(found) for name in NAMES if (found := source.at(name, path))]
