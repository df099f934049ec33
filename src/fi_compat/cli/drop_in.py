"""A layer as an engine brings it to the drop-in functions: repacked, and in FlashInfer's terms."""

import dataclasses

from fi_compat.spec import BLOCK, LayerSpec, Routing, round_up
from fi_compat.spec.activations import BIASES
from fi_compat.versions.trtllm import kernels, routing_methods

_PADDED_HIDDEN_UNIT = 256


def layer_of(spec: LayerSpec) -> LayerSpec | None:
    """None where FlashInfer's signatures cannot express the layer, so that no call is made.

    Sizes that the layout cannot hold are padded. Where no method computes the routing, the caller
    routes.
    """
    kernel, routing = kernels.for_format(spec.format), spec.routing
    terms = {*kernel.terms}.union(*kernel.terms_with.values())
    terms = terms.difference(() if kernel.takes_fp4 else BIASES)
    can_weight_input = "use_routing_scales_on_input" in kernel.own
    if (
        spec.static_scales != spec.format.calibrated
        or not spec.terms <= terms
        or (routing.weight_on_input and not can_weight_input)
    ):
        return None
    if method_of(routing) is None:
        routing = Routing("custom", routing.top_k, weight_on_input=routing.weight_on_input)
    across, within = kernel.layout_multiples
    within = within if spec.activation.gated else min(2 * within, BLOCK)
    return dataclasses.replace(
        spec,
        hidden=round_up(spec.hidden, _PADDED_HIDDEN_UNIT) if spec.hidden % across else spec.hidden,
        intermediate=round_up(spec.intermediate, within),
        routing=routing,
        layout=kernel.layout,
        drop_in=True,
    )


def method_of(routing: Routing) -> str | None:
    """The `RoutingMethodType` that means exactly this routing, with its scale."""
    groups, has_bias = (routing.n_group, routing.topk_group), bool(routing.bias)
    wanted = dataclasses.replace(routing, weight_on_input=False)
    for method in routing_methods.methods_for(routing):
        if wanted == routing_methods.routing_of(
            method, routing.top_k, groups, routing.scale, has_bias, True
        ):
            return method
    return None
