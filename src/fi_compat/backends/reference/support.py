"""What the reference backend can run."""

from typing import TYPE_CHECKING

from fi_compat.backends.base import Assessment, Backend, Note, Runner
from fi_compat.features import Features
from fi_compat.spec import LayerSpec, formats
from fi_compat.spec.activations import ACTIVATIONS
from fi_compat.spec.gpus import Gpu

if TYPE_CHECKING:
    import torch


class ReferenceBackend(Backend):
    name = "reference"
    formats = formats.FORMATS
    activations = ACTIVATIONS
    is_reference = True

    def assess(
        self, features: Features, gpu: Gpu | None, spec: LayerSpec, routing: str
    ) -> Assessment:
        unused = Note("static-scales-unused", "activations are not quantised")
        return Assessment(caveats=(unused,) if spec.static_scales else ())

    def runner(self, assessment: Assessment, spec: LayerSpec, device: "torch.device") -> Runner:
        from fi_compat.backends.reference.runner import ReferenceRunner

        return ReferenceRunner(spec)
