"""One defect of the trtllm functions. The table of them is in `defects`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu
from fi_compat.versions.defect import DefectRecord
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.remedies import Action, Remedy


class Call(NamedTuple):
    """A way of calling one build for one layer, which a defect may or may not spoil."""

    features: Features
    spec: LayerSpec
    setup: CallSetup
    gpu: Gpu | None = None

    def native(self, *methods: str) -> bool:
        return self.setup.kind == "native" and (not methods or self.setup.method in methods)


@dataclass(frozen=True, kw_only=True)
class Defect(DefectRecord):
    remedy: Remedy
    spoils: Callable[[Call], object] = lambda call: True

    @property
    def action(self) -> Action:
        return self.remedy.action

    def affects(self, call: Call) -> bool:
        """A remedy is safe on any build, so it is applied where the source does not say."""
        return self.present_in(call.features) is not False and bool(self.spoils(call))
