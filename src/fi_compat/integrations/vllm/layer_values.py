"""Makes vLLM's trtllm experts compute the routing that the layer has.

vLLM runs them inside an operator of its own, so torch.compile does not trace this code.
"""

import enum
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from fi_compat.integrations.common import hooks
from fi_compat.integrations.vllm.protocols import GroupedRouter

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
_PLAIN_METHODS = "Renormalize", "RenormalizeNaive", "SigmoidRenorm", "Sigmoid", "Llama4"
_LOST = {"topk_group": "topk_group", "routing_bias": "e_score_correction_bias"}
"""vLLM's name for each of these arguments of FlashInfer."""
_Apply = Callable[..., object]


def install() -> None:
    for format in ("fp8", "nvfp4", "mxfp4"):
        hooks.after_import(f"{_FUSED_MOE}.experts.trtllm_{format}_moe", _mend_experts)
    hooks.after_import(f"{_FUSED_MOE}.experts.trtllm_nvfp4_moe", _decline_llama4)
    hooks.after_import(f"{_FUSED_MOE}.router.router_factory", _name_only_a_true_method)


def _experts(module: ModuleType, base: str, method: str) -> Iterator[Any]:
    """The module's classes of this kind that define the method."""
    kind = getattr(importlib.import_module(f"{_FUSED_MOE}.modular_kernel"), base)
    for each in list(vars(module).values()):
        is_local = isinstance(each, type) and each.__module__ == module.__name__
        if is_local and issubclass(each, kind) and method in vars(each):
            yield each


def _mend_experts(module: ModuleType) -> None:
    for kind in _experts(module, "FusedMoEExpertsMonolithic", "apply"):
        kind.apply = _by_name(_with_the_layer_s_values, kind.apply)
    for kind in _experts(module, "FusedMoEExpertsModular", "apply"):
        kind.apply = _by_name(_weighting_once, kind.apply)


def _by_name(mended: Callable[[_Apply, dict[str, Any]], object], apply: _Apply) -> _Apply:
    names = tuple(inspect.signature(apply).parameters)

    @functools.wraps(apply)
    def named(*args: object, **kwargs: object) -> object:
        return mended(apply, dict(zip(names, args, strict=False), **kwargs))

    return named


def _with_the_layer_s_values(apply: _Apply, given: dict[str, Any]) -> object:
    """The per-tensor call leaves `topk_group` out, and 0.20 rounds the bias to bf16."""
    known = {name: given[own] for name, own in _LOST.items() if given.get(own) is not None}
    if not known:
        return apply(**given)
    from fi_compat.fused_moe import overrides

    with overrides.stated(known):
        return apply(**given)


def _weighting_once(apply: _Apply, given: dict[str, Any]) -> object:
    """Where vLLM has put the weights on the input, it also hands them over for the output."""
    if given.get("apply_router_weight_on_input"):
        given["topk_weights"] = given["topk_weights"].new_ones(given["topk_weights"].shape)
    return apply(**given)


def _decline_llama4(module: ModuleType) -> None:
    """FlashInfer's FP4 routing can weight only the output. vLLM then routes by itself."""

    def narrowed(ask: Callable[..., bool]) -> Callable[..., bool]:
        @functools.wraps(ask)
        def supports(method: enum.Enum, *args: object, **kwargs: object) -> bool:
            return method.name != "Llama4" and ask(method, *args, **kwargs)

        return supports

    for kind in _experts(module, "FusedMoEExpertsMonolithic", "_supports_routing_method"):
        ask = vars(kind)["_supports_routing_method"].__func__
        setattr(kind, ask.__name__, staticmethod(narrowed(ask)))


def _name_only_a_true_method(factory: ModuleType) -> None:
    """For a router that names no method, vLLM takes experts to which it hands its own choice.

    The name is withdrawn once the router is made, or vLLM 0.20 would make one with no factor.
    """
    create, grouped = factory.create_fused_moe_router, factory.GroupedTopKRouter
    unspecified = importlib.import_module(f"{_FUSED_MOE}.config").RoutingMethodType.Unspecified
    unnamed = type(grouped.__name__, (grouped,), {"routing_method_type": unspecified})

    @functools.wraps(create)
    def create_fused_moe_router(*args: object, **kwargs: object) -> object:
        router = create(*args, **kwargs)
        if type(router) is grouped and not _is_true(router):
            router.__class__ = unnamed
        return router

    vars(factory)["create_fused_moe_router"] = create_fused_moe_router


def _is_true(router: GroupedRouter) -> bool:
    """FlashInfer's plain methods have no groups and no factor, and DeepSeekV3 renormalises."""
    if router.routing_method_type.name in _PLAIN_METHODS:
        return router.num_expert_group <= 1 and router.routed_scaling_factor == 1
    return router.routing_method_type.name != "DeepSeekV3" or router.renormalize
