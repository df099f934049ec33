"""Our router on its own, for callers who want the choice of experts back."""

import dataclasses

import torch
from torch import Tensor

from fi_compat.kernels.common import availability
from fi_compat.routers import selection
from fi_compat.spec import LayerSpec
from fi_compat.tensors import ExpertTensors, on_device


class ExternalRouter:
    """One launch where Triton can run, and PyTorch's operations elsewhere."""

    def __init__(self, spec: LayerSpec, device: torch.device) -> None:
        # To a layer that holds every expert, local ids are global ones.
        self._whole = dataclasses.replace(spec, local_experts=spec.num_experts, expert_offset=0)
        self._fused = availability.launches_on(device)

    def __call__(self, tensors: ExpertTensors, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return fp32 weights and int32 global ids, [tokens, top_k], best first."""
        if not self._fused or torch.compiler.is_compiling() or not len(logits):
            return selection.select(self._whole.routing, logits.detach(), tensors.router_bias)
        from fi_compat.kernels.common import dispatch

        with on_device(logits.device):
            return dispatch.route(self._whole, tensors._replace(expert_map=None), logits)
