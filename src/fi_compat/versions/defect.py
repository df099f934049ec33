"""The record of one FlashInfer defect. The table of them is in `defects`."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.versions.route import Route

UPSTREAM = "https://github.com/flashinfer-ai/flashinfer"


class Call(NamedTuple):
    """A way of calling one build for one layer, which a defect may or may not spoil."""

    features: Features
    spec: LayerSpec
    route: Route

    def native(self, *methods: str) -> bool:
        return self.route.kind == "native" and (not methods or self.route.method in methods)


class Action(enum.Enum):
    ROUTE_OUTSIDE = enum.auto()
    """Rules out native routing."""
    AVOID_KERNEL = enum.auto()
    """Rules out the kernel, whoever routes."""
    MEND = enum.auto()
    """The backend changes the call, and the plan lists a workaround."""
    ROUTINE = enum.auto()
    """Handled on every build at no cost, so plans do not mention it."""
    NOTE = enum.auto()
    """A loss of precision that the caller can opt out of. The plan lists a caveat."""
    WARN = enum.auto()
    """No remedy is applied. The plan lists a caveat, and the user is warned once."""


class Effect(enum.Enum):
    """What a defect does to a direct call that meets it."""

    RAISES = enum.auto()
    WRONG = enum.auto()
    """A wrong result for ordinary input, and no error."""
    RARE = enum.auto()
    """A wrong result or a fault, for rare input only."""
    NONE = enum.auto()
    """The result is right."""


@dataclass(frozen=True)
class Defect:
    id: str
    releases: str
    first_good: str | None
    trigger: str
    symptom: str
    remedy: str
    upstream: int | None
    """The number of the upstream issue or pull request, if there is one."""
    evidence: Literal["reported", "source", "python", "launcher", "hopper"]
    action: Action
    effect: Effect
    spoils: Callable[[Call], object] = lambda call: True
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

    def affects(self, call: Call) -> bool:
        present = self.present_in(call.features)
        if present is None:
            # A remedy is safe on any build. A warning about a defect that we cannot see is noise.
            present = self.action is not Action.WARN
        return present and bool(self.spoils(call))
