"""Typed access to part of a config, with errors that name the file and the key."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from fi_compat.errors import InputError, UnsupportedModelError
from fi_compat.spec.layer import LARGEST_SIZE


@dataclass(frozen=True)
class Section:
    """A key whose value is null counts as absent."""

    values: Mapping[str, object]
    origin: str
    path: str = ""
    spelled: Mapping[str, str] = field(default_factory=dict)
    """The file's own names for the keys that were renamed."""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, complaint: str) -> InputError:
        return InputError(self._about(key, complaint))

    def refusal(self, key: str, reason: str) -> UnsupportedModelError:
        """For a value that is valid, and asks for what we lack."""
        return UnsupportedModelError(self._about(key, reason))

    def state(self, key: str) -> str:
        """Such as `text_config.n_group is 8`."""
        shown = json.dumps(self.values[key], default=str)[:120] if key in self else "missing"
        return f"{self.path}{self.spelled.get(key, key)} is {shown}"

    def _about(self, key: str, remark: str) -> str:
        return f"{self.origin}: {self.state(key)}; {remark}."

    def section(self, key: str) -> "Section":
        value = self.values.get(key)
        if not isinstance(value, Mapping):
            raise self.error(key, "expected an object")
        return Section(value, self.origin, f"{self.path}{key}.")

    def integer(
        self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST_SIZE
    ) -> int:
        value = self._get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise self.error(key, f"expected an integer of at least {least}")
        if value > most:
            raise self.error(key, f"that is over the limit of {most}")
        return value

    def number(self, key: str) -> float:
        value = self.values.get(key)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not abs(value) <= sys.float_info.max
        ):
            raise self.error(key, "expected a finite number")
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "expected true or false")
        return value

    def word(self, key: str, default: str | None = None) -> str:
        """Return a string in lower case."""
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.error(key, "expected a string")
        return value.lower()

    def items(self, key: str) -> list[object]:
        value = self._get(key, [])
        if not isinstance(value, list | tuple):
            raise self.error(key, "expected a list")
        return list(value)

    def is_absent_or(self, key: str, *allowed: object) -> bool:
        value = self.values.get(key)
        return value is None or (value.lower() if isinstance(value, str) else value) in allowed

    def absent_or(self, key: str, *allowed: object, because: str) -> None:
        if not self.is_absent_or(key, *allowed):
            raise self.refusal(key, because)

    def _get(self, key: str, default: object) -> object:
        return self.values[key] if key in self else default
