"""`num_fused_shared_experts` with our router: they are further experts that every token chooses."""

import dataclasses

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError
from fi_compat.spec import LayerSpec
from fi_compat.tensors import ExpertTensors

OPTION = "num_fused_shared_experts"


def as_routed(spec: LayerSpec, given: object, tensors: ExpertTensors) -> LayerSpec:
    """The layer in which they follow the routed experts."""
    shared = checks.integer(OPTION, given, least=0)
    if spec.local_experts != spec.num_experts:
        raise InputError(
            f"{OPTION} is {shared}, and local_num_experts={spec.local_experts} is not all "
            f"{spec.num_experts} experts. Each rank would add them. Run them beside the call."
        )
    if (held := len(tensors.first.values)) != spec.num_experts + shared:
        raise InputError(
            f"gemm1_weights holds {held} experts; with {OPTION}={shared}, expected "
            f"{spec.num_experts + shared}: the routed ones, and then the shared ones."
        )
    return dataclasses.replace(
        spec,
        num_experts=spec.num_experts + shared,
        local_experts=spec.num_experts + shared,
        routing=dataclasses.replace(spec.routing, top_k=spec.routing.top_k + shared),
        options=spec.options - {OPTION},
    )


def chosen_too(weights: Tensor, ids: Tensor, first: int, end: int) -> tuple[Tensor, Tensor]:
    shared = torch.arange(first, end, dtype=ids.dtype, device=ids.device).expand(len(ids), -1)
    return torch.cat([weights, weights.new_ones(shared.shape)], 1), torch.cat([ids, shared], 1)
