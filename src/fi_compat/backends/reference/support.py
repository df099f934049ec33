"""What the reference backend can run."""

from typing import TYPE_CHECKING

from fi_compat.backends.base import Assessment, Backend, Note, Runner
from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import GeGLU, ReLU2, SwiGLU, SwiGLUStep
from fi_compat.spec.formats import BLOCK_FP8, MXFP4, MXFP8, NVFP4, PER_CHANNEL_FP8, PER_TENSOR_FP8
from fi_compat.spec.gpus import Gpu

if TYPE_CHECKING:
    import torch


class ReferenceBackend(Backend):
    name = "reference"
    formats = BLOCK_FP8, PER_TENSOR_FP8, PER_CHANNEL_FP8, MXFP8, NVFP4, MXFP4
    activations = SwiGLU, SwiGLUStep, GeGLU, ReLU2
    takes_split_limit = True
    is_reference = True

    def assess(
        self, features: Features, gpu: Gpu | None, spec: LayerSpec, routing: str
    ) -> Assessment:
        unused = Note("static-scales-unused", "activations are not quantised")
        return Assessment(caveats=(unused,) if spec.static_scales else ())

    def runner(self, assessment: Assessment, spec: LayerSpec, device: "torch.device") -> Runner:
        from fi_compat.backends.reference.runner import ReferenceRunner

        return ReferenceRunner(spec)
