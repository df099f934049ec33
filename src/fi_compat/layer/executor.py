"""A layer without its tensors: what `prepare` and the drop-in functions both run on."""

import contextlib

import torch
from torch import Tensor

from fi_compat import features, plan
from fi_compat.backends.base import Extra
from fi_compat.backends.registry import BACKENDS
from fi_compat.backends.tensors import Batch, ExpertTensors
from fi_compat.errors import UnsupportedError
from fi_compat.plan import Choice
from fi_compat.spec import LayerSpec, gpus


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_writable(out: Tensor) -> bool:
    """Can a kernel write it in place?"""
    return out.is_contiguous() and not out.requires_grad and out.data_ptr() % 16 == 0


class Executor:
    def __init__(self, spec: LayerSpec, choice: Choice, device: torch.device) -> None:
        assert choice.backend is not None
        self.spec, self.choice, self.device = spec, choice, device
        self.backend = BACKENDS[choice.backend]
        with on_device(device):
            self.runner = self.backend.runner(choice.assessment, spec, device)
        self._one_of_several = device.type == "cuda" and torch.cuda.device_count() > 1

    @classmethod
    def again(cls, spec: LayerSpec, choice: Choice, device: torch.device) -> "Executor":
        """Follow a choice that was made in another process, if it holds in this one."""
        assert choice.backend is not None
        assert choice.routing is not None
        build = features.probe()
        here = plan.choose(build, gpus.of_device(device), spec, choice.backend, choice.routing)
        if here.backend is None or here.assessment.instructions != choice.assessment.instructions:
            raise UnsupportedError(
                f"This layer was prepared for the {choice.backend} backend with another GPU or "
                f"FlashInfer, and its plan does not hold on {device} with FlashInfer "
                f"{build.version or build.status}. Send its weights and router, and prepare here."
            )
        return cls(spec, choice, device)

    def launch(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra = None
    ) -> Tensor:
        """Run a batch that has been checked. `out` may have any strides, and leading dimensions."""
        if self._one_of_several and torch.cuda.current_device() != self.device.index:
            with on_device(self.device):
                return self.launch(tensors, batch, out, extra)
        if not batch.x.shape[0]:
            return batch.new_output() if out is None else out
        if torch.is_grad_enabled():
            batch = batch.detached()
        if out is None:
            return self.runner(tensors, batch, None, extra)
        if is_writable(out):
            self.runner(
                tensors, batch, out if out.ndim == 2 else out.view(-1, out.shape[-1]), extra
            )
        else:
            out.detach().copy_(self.runner(tensors, batch, None, extra).view(out.shape))
        return out
