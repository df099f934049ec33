"""What is recorded of a FlashInfer defect, whichever of its MoE families has it."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, Protocol

from fi_compat.features import Features

UPSTREAM = "https://github.com/flashinfer-ai/flashinfer"


class Effect(enum.Enum):
    """What a defect does to a direct call that meets it."""

    RAISES = enum.auto()
    HANGS = enum.auto()
    WRONG = enum.auto()
    """A wrong result for ordinary input, and no error."""
    RARE = enum.auto()
    """A wrong result or a fault, for rare input only."""
    NONE = enum.auto()
    """The result is right, and comes: it costs only time or host memory."""


class Described(Protocol):
    @property
    def text(self) -> str: ...


@dataclass(frozen=True)
class DefectRecord:
    id: str
    releases: str
    first_good: str | None
    _: KW_ONLY
    trigger: str
    symptom: str
    remedy: Described
    upstream: int | None
    """The number of the upstream issue or pull request, if there is one."""
    evidence: Literal["reported", "source", "python", "launcher", "hopper"]
    effect: Effect
    marker: str | None = None
    """The probe's marker that detects it. None: every build has it."""
    provided: Callable[[Features], object] = lambda features: True
    """A condition on the build that no marker shows."""

    @property
    def link(self) -> str | None:
        return f"{UPSTREAM}/issues/{self.upstream}" if self.upstream else None

    def present_in(self, features: Features) -> bool | None:
        """None means that the source does not say."""
        if not features.parameters or not self.provided(features):
            return False
        return features.markers.get(self.marker) if self.marker else True
