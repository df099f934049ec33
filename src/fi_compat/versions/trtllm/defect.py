"""The record of one FlashInfer defect. The table of them is in `defects`."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.remedies import Action, Remedy

UPSTREAM = "https://github.com/flashinfer-ai/flashinfer"


class Call(NamedTuple):
    """A way of calling one build for one layer, which a defect may or may not spoil."""

    features: Features
    spec: LayerSpec
    setup: CallSetup
    gpu: Gpu | None = None

    def native(self, *methods: str) -> bool:
        return self.setup.kind == "native" and (not methods or self.setup.method in methods)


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


@dataclass(frozen=True)
class Defect:
    id: str
    releases: str
    first_good: str | None
    trigger: str
    symptom: str
    remedy: Remedy
    upstream: int | None
    """The number of the upstream issue or pull request, if there is one."""
    evidence: Literal["reported", "source", "python", "launcher", "hopper"]
    effect: Effect
    spoils: Callable[[Call], object] = lambda call: True
    marker: str | None = None
    """The probe's marker that detects it. None: every build has it."""
    provided: Callable[[Features], object] = lambda features: True
    """A condition on the build that no marker shows."""

    @property
    def action(self) -> Action:
        return self.remedy.action

    @property
    def link(self) -> str | None:
        return f"{UPSTREAM}/issues/{self.upstream}" if self.upstream else None

    def present_in(self, features: Features) -> bool | None:
        """None means that the source does not say."""
        if not features.parameters or not self.provided(features):
            return False
        return features.markers.get(self.marker) if self.marker else True

    def affects(self, call: Call) -> bool:
        """A remedy is safe on any build, so it is applied where the source does not say."""
        return self.present_in(call.features) is not False and bool(self.spoils(call))
