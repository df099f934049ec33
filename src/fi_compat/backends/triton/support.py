"""What the triton backend can run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fi_compat.backends.base import Assessment, Backend, Note, Runner
from fi_compat.features import Features
from fi_compat.spec import LayerSpec, gpus
from fi_compat.spec.activations import GeGLU, ReLU2, SwiGLU, SwiGLUStep
from fi_compat.spec.formats import BLOCK_FP8, MXFP4, MXFP8, NVFP4, PER_CHANNEL_FP8, PER_TENSOR_FP8
from fi_compat.spec.gpus import Gpu

if TYPE_CHECKING:
    import torch


class TritonBackend(Backend):
    name = "triton"
    formats = BLOCK_FP8, PER_TENSOR_FP8, PER_CHANNEL_FP8, MXFP8, NVFP4, MXFP4
    activations = SwiGLU, SwiGLUStep, GeGLU, ReLU2
    takes_split_limit = True
    can_be_batch_invariant = True

    def assess(
        self, features: Features, gpu: Gpu | None, spec: LayerSpec, routing: str
    ) -> Assessment:
        instead = "stay in bf16" if spec.format.is_microscaled else "get dynamic scales"
        caveats = (
            (Note("static-scales-unused", f"activations {instead}"),) if spec.static_scales else ()
        )
        return Assessment(tuple(_objections(gpu, spec)), caveats=caveats)

    def runner(self, assessment: Assessment, spec: LayerSpec, device: "torch.device") -> Runner:
        from fi_compat.backends.triton.runner import TritonRunner

        gpu = gpus.of_device(device)
        assert gpu is not None
        return TritonRunner(spec, gpu)


def _objections(gpu: Gpu | None, spec: LayerSpec) -> Iterator[str]:
    if gpu is None or gpu.capability < (8, 9):
        here = f"{gpu.name} is {gpu.architecture}" if gpu else "this is a CPU"
        yield f"needs FP8 tensor cores, sm_89 or later; {here}"
    elif not gpu.triton:
        yield gpu.no_triton_because
    for name, size in (("hidden", spec.hidden), ("intermediate", spec.intermediate)):
        if size % 16:
            yield f"the {name} size must be a multiple of 16, not {size}"
