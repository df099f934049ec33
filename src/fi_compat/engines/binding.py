"""Binds an engine's imports and calls to a build's signatures, as Python would."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fi_compat.engines.api import AT_LEAST, Api, Parameters
from fi_compat.engines.uses import Call, Use

MISREAD = "shifted arguments"
"""The failure of a call that Python accepts, with values in the wrong parameters."""
SPOILED = "wrong results"
"""The failure of a call that binds, and meets a defect that has no remedy."""


class Mismatch(NamedTuple):
    use: Use
    error: str
    """What the engine would raise, or `MISREAD` or `SPOILED`."""
    reason: str
    """Follows the build's name: "has no flashinfer.gdn_prefill"."""

    @property
    def is_survived(self) -> bool:
        """The engine notices by itself, and goes on to its next choice."""
        is_raised = self.error not in (MISREAD, SPOILED)
        return is_raised and bool({self.error, "Exception"} & self.use.caught)


def mismatches(uses: Iterable[Use], api: Api) -> list[Mismatch]:
    """In the order of the source, each reason once."""
    found: dict[str, Mismatch] = {}
    absent: list[str] = []
    for use in uses:
        if not any(use.name == name or use.name.startswith(f"{name}.") for name in absent):
            for error, reason in _mismatches(use, api):
                found.setdefault(reason, Mismatch(use, error, reason))
            absent += [use.name] * (api.parameters(use.name) is None)
    return list(found.values())


def _mismatches(use: Use, api: Api) -> Iterator[tuple[str, str]]:
    if use.module and (least := api.least_python(use.module)) and sys.version_info < least:
        yield "TypeError", f"cannot import {use.module} before Python {least[0]}.{least[1]}"
    elif AT_LEAST in use.name and api.parameters(use.name) is None:
        yield "Exception", f"is older than the {use.name.partition(AT_LEAST)[2]} that is asserted"
    elif (parameters := api.parameters(use.name)) is None:
        yield "ImportError" if use.module else "AttributeError", f"has no {use.name}"
    elif use.call:
        parts = use.name.rpartition(":")[2].split(".")
        is_method = len(parts) > 1 and parts[-2][0].isupper()
        yield from _bind(".".join(parts[-1 - is_method :]) + "()", use.call, parameters)


def _bind(function: str, call: Call, parameters: Parameters) -> Iterator[tuple[str, str]]:
    names = [each.rstrip("=") for each in parameters]
    star = next((place for place, name in enumerate(names) if name.startswith("*")), len(names))
    by_position = names[: min(star, len(call.positional))]
    if unknown := [key for key in call.keywords if key not in names and "**kwargs" not in names]:
        yield "TypeError", f"has no {', '.join(f'{key}=' for key in unknown)} in {function}"
    if len(call.positional) > star and "*args" not in names:
        yield "TypeError", f"takes {star} arguments in {function}, not {len(call.positional)}"
    if twice := [key for key in call.keywords if key in by_position]:
        yield "TypeError", f"has {twice[0]} in another position in {function}"
    given = {*by_position, *call.keywords}
    lacking = [each for each in parameters if each.isidentifier() and each not in given]
    if lacking and call.is_complete:
        yield "TypeError", f"also needs {', '.join(lacking)} in {function}"
    # One variable may have another parameter's name by chance. Two, moved alike, do not.
    moved = [
        (names.index(name) - place, name, names[place])
        for place, name in enumerate(call.positional[:star])
        if name in names[:star] and name != names[place]
    ]
    for (shift, name, taken_for), (next_shift, _, _) in itertools.pairwise(moved):
        if shift == next_shift:
            yield MISREAD, f"would take the argument {name} for {taken_for} in {function}"
            break
