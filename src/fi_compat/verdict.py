"""One candidate's answer to the planner."""

from dataclasses import dataclass
from typing import Generic, TypeVar

Details = TypeVar("Details")


@dataclass(frozen=True)
class Verdict(Generic[Details]):
    """A candidate can run the layer exactly when it has no objections."""

    objections: tuple[str, ...] = ()
    workarounds: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    details: Details | None = None
    """What its backend needs to know to run."""
