"""`prepare`, which checks a layer's weights and router, and binds them to a backend."""

import torch

from fi_compat import checks, routers
from fi_compat.backends.tensors import as_stored
from fi_compat.errors import InputError
from fi_compat.layer import binding
from fi_compat.layer.call import Layer
from fi_compat.layer.executor import is_capturing
from fi_compat.routers import Router, selection
from fi_compat.spec import LayerSpec
from fi_compat.weights import Weights, format_of, sizes_of
from fi_compat.weights.base import check_scale_values


def prepare(
    weights: Weights,
    router: Router,
    backend: str = "auto",
    *,
    routing: str = "auto",
    self_check: bool | None = None,
) -> Layer:
    """Choose how to run a layer on its weights' device, and put the weights in that form.

    `backend` is "auto", "trtllm", "triton" or "reference", and `routing` is "auto", "native" or
    "external". One that is named is used or refused, never swapped. `self_check=False` skips
    the comparison with the reference, as FI_COMPAT_SELF_CHECK=0 does by default.
    """
    return Layer(bind_weights(weights, router, backend, routing, self_check), router)


def bind_weights(
    weights: Weights, router: Router, backend: str, routing: str = "auto", check: bool | None = None
) -> binding.Binding:
    if not isinstance(weights, Weights):
        raise InputError(
            f"weights is a {type(weights).__name__}; expected a weights object such as "
            "BlockFp8Weights(gate_up, gate_up_scale, down, down_scale)."
        )
    device, experts = weights.gate_up.device, weights.num_experts
    assert experts is not None
    if device.type == "meta":
        raise InputError("weights are on the meta device; load their values before prepare.")
    arithmetic, bias = routers.describe(router)
    selection.check_fit(arithmetic, experts)
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS, (experts,), "one value per expert of the layer")
        bias = bias.detach().to(device, torch.float32, copy=True).contiguous()

    if not is_capturing(device):
        check_scale_values(weights)
        if bias is not None and bias.isnan().any():
            raise InputError("bias holds NaN; check that the router's bias was loaded.")
    stored = as_stored(weights, bias)
    local, hidden, intermediate = sizes_of(weights)
    spec = LayerSpec(
        format_of(weights),
        experts,
        local,
        weights.expert_offset,
        hidden,
        intermediate,
        arithmetic,
        static_scales=stored.first.input_scale is not None,
    )
    return binding.bind(spec, stored, backend, routing, check)
