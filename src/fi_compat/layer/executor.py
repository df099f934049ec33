"""A layer without its tensors: what `prepare` and the drop-in functions both run on."""

import torch
from torch import Tensor

from fi_compat import features, plan
from fi_compat.backends import precompile
from fi_compat.backends.base import Extra
from fi_compat.backends.external_router import ExternalRouter
from fi_compat.backends.registry import BACKENDS
from fi_compat.errors import UnsupportedError
from fi_compat.numerics.precision import without_autocast
from fi_compat.plan import Choice
from fi_compat.spec import LayerSpec, gpus, parts
from fi_compat.tensors import Batch, ExpertTensors, may_overlap, on_device, present


def is_writable(out: Tensor, batch: Batch) -> bool:
    """Can a kernel write it in place?

    Not where it lies on input that is still to be read, as a long batch's later chunks are. `x`
    itself will do, since each row is read before it is written.
    """
    if not out.is_contiguous() or out.requires_grad or out.data_ptr() % 16:
        return False
    x = batch.x
    is_x = out.data_ptr() == x.data_ptr() and out.itemsize == x.itemsize and x.is_contiguous()
    inputs = batch[1:] if is_x else batch
    return not any(each is not None and may_overlap(out, each) for each in inputs)


class Executor:
    def __init__(self, spec: LayerSpec, choice: Choice, device: torch.device) -> None:
        assert choice.backend is not None
        self.spec, self.choice, self.device = spec, choice, device
        self.backend = BACKENDS[choice.backend]
        with on_device(device):
            self.runner = self.backend.runner(choice.assessment, spec, device)
        self.external_router = ExternalRouter(spec, device)
        self._device_type = device.type
        self._one_of_several = device.type == "cuda" and torch.cuda.device_count() > 1

    @classmethod
    def again(cls, spec: LayerSpec, choice: Choice, device: torch.device) -> "Executor":
        """Follow a choice that was made in another process, if it holds in this one."""
        assert choice.backend is not None
        assert choice.routing is not None
        build = features.probe()
        # A routing that is named can have other instructions than the same one left to `auto`.
        plans = (
            plan.choose(build, gpus.of_device(device), spec, choice.backend, routing)
            for routing in (choice.routing, "auto")
        )
        wanted = choice.assessment.instructions
        if not any(each.backend and each.assessment.instructions == wanted for each in plans):
            raise UnsupportedError(
                f"This layer was prepared for the {choice.backend} backend with another GPU or "
                f"FlashInfer, and its plan does not hold on {device} with FlashInfer "
                f"{build.version or build.status}. Send its weights and router, and prepare here."
            )
        return cls(spec, choice, device)

    @without_autocast()
    def compile_ahead(self, tensors: ExpertTensors) -> None:
        precompile.compile_all(self.spec, tensors, self.runner, self.external_router)

    def launch(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra = None
    ) -> Tensor:
        """Run a batch that has been checked. `out` may have any strides, and leading dimensions."""
        if self._one_of_several and torch.cuda.current_device() != self.device.index:
            with on_device(self.device):
                return self.launch(tensors, batch, out, extra)
        if torch.is_autocast_enabled(self._device_type):
            with torch.autocast(self._device_type, enabled=False):
                return self.launch(tensors, batch, out, extra)
        if not batch.x.shape[0]:
            return batch.new_output() if out is None else out
        if torch.is_grad_enabled():
            batch = batch.detached()
        if batch.ids is not None and batch.ids.shape[1] != self.spec.routing.top_k:
            return self._launch_folded(tensors, batch, out)
        if out is None:
            return self.runner(tensors, batch, None, extra)
        if is_writable(out, batch):
            self.runner(
                tensors, batch, out if out.ndim == 2 else out.view(-1, out.shape[-1]), extra
            )
        else:
            out.detach().copy_(self.runner(tensors, batch, None, extra).view(out.shape))
        return out

    def _launch_folded(self, tensors: ExpertTensors, batch: Batch, out: Tensor | None) -> Tensor:
        """Bring a choice of any width to the plan's: pad it, and fold it into rows to be summed."""
        ids, top_k = present(batch.ids), self.spec.routing.top_k
        tokens, width = ids.shape
        rows = max(1, parts(width, top_k))
        ids, weights = (
            torch.nn.functional.pad(each, (0, rows * top_k - width), value=filler).reshape(
                -1, top_k
            )
            for each, filler in ((ids, -1), (present(batch.weights), 0))
        )
        if rows == 1:
            return self.launch(tensors, Batch(*batch[:2], None, ids, weights), out)
        folded = batch.repeated(rows, self.spec.format)._replace(ids=ids, weights=weights)
        total = self.runner(tensors, folded, None).view(tokens, rows, -1).sum(1)
        if out is not None:
            out.detach().copy_(total.view(out.shape))
        return total if out is None else out
