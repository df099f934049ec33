"""Which known defects a call meets if it goes to FlashInfer's own function as it is.

This reads only the call's routing, sizes and types, so it also serves a call whose weights or
options are unknown to us.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_compat import checks, features
from fi_compat.fused_moe import describe
from fi_compat.fused_moe.arguments import settings_of
from fi_compat.fused_moe.enums import Fp8QuantizationType, RoutingMethodType
from fi_compat.spec import LayerSpec, Routing, gpus
from fi_compat.tensors import hidden_size
from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm import guards, kernels
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.defects import DEFECTS
from fi_compat.versions.trtllm.eras import era_of
from fi_compat.versions.trtllm.kernels import Kernel
from fi_compat.versions.trtllm.remedies import Action, Remedy

# The argument through which each of these does its harm, and none if that is bf16.
_SPARE_BF16 = {
    "fp32-logits-read-as-bf16": "routing_logits",
    "fp4-logits-misread": "routing_logits",
    "unfinalized-weights-mislabelled": "routing_logits",
    "bias-read-as-bf16": "routing_bias",
    "grouped-bias-rounded": "routing_bias",
}
# `pass_through` applies these, or holds the batch to the sizes that need none.
_APPLIED = {
    *(Remedy.NO_TUNING, Remedy.NO_PDL, Remedy.COPY_OUTPUT),
    *(Remedy.CHUNK_BY_ROWS, Remedy.CHUNK_BY_INPUT, Remedy.REPEAT_TOKENS),
    *guards.REMEDIES,
}
# The records name only the methods that we call. These have the same kernels and defects.
_RECORDED_AS = {"RenormalizeNaive": "Renormalize", "SigmoidRenorm": "Sigmoid"}
_SETTINGS = (
    *("num_experts", "top_k", "n_group", "topk_group", "intermediate_size", "local_expert_offset"),
    *("local_num_experts", "routed_scaling_factor", "routing_method_type"),
)


class Outline(NamedTuple):
    """All of a call that decides which defects it meets."""

    spec: LayerSpec
    kernel: Kernel
    method: str | None
    """None for a pre-routed call."""
    in_bf16: frozenset[str]
    device: torch.device


def outline_of(function: str, given: Mapping[str, Any], options: frozenset[str]) -> Outline:
    """Raises InputError where the routing or the sizes make no sense."""
    x = checks.dense("hidden_states", given.get("hidden_states"))
    if x.ndim != 2:
        raise checks.wrong_shape("hidden_states", x, "[tokens, hidden]")
    kernel = _kernel(function, x, given.get("fp8_quantization_type"))
    settings = describe.Settings._make(settings_of(kernel, dict.fromkeys(_SETTINGS) | dict(given)))
    method = None if settings.pre_routed else _method(settings.routing_method_type or 0)
    if method is not None and method in RoutingMethodType.__members__:
        settings = settings._replace(routing_method_type=RoutingMethodType[method])
    if method is None or method in RoutingMethodType.__members__:
        routing = describe.routing_of(settings, has_bias=given.get("routing_bias") is not None)
    else:
        routing = Routing("custom", checks.integer("top_k", settings.top_k, least=1))
    spec = LayerSpec(
        kernel.format,
        checks.integer("num_experts", settings.num_experts, least=1),
        checks.integer("local_num_experts", settings.local_num_experts, least=1),
        checks.integer("local_expert_offset", settings.local_expert_offset, least=0),
        hidden_size(x),
        checks.integer("intermediate_size", settings.intermediate_size, least=1),
        routing,
        static_scales=kernel.format.calibrated,
        layout=kernel.layout,
        drop_in=True,
        options=options,
        terms=frozenset(term for term, (name, _) in kernels.TERMS.items() if name in options),
        float_input=kernel.float_input,
    )
    types = {name: getattr(given.get(name), "dtype", None) for name in _SPARE_BF16.values()}
    in_bf16 = frozenset(name for name, dtype in types.items() if dtype == torch.bfloat16)
    return Outline(spec, kernel, method, in_bf16, x.device)


def as_given(outline: Outline) -> Call:
    build, (spec, kernel, method, _, device) = features.probe(), outline
    method = method and _RECORDED_AS.get(method, method)
    setup = CallSetup(
        "packed" if method is None else "native",
        kernel,
        method or "Renormalize",
        columns=spec.num_experts,
        top_k=spec.routing.top_k,
        choices=spec.routing.top_k,
        rows=1,
        slice_size=spec.local_experts,
        offset=spec.expert_offset,
        logits=era_of(build, kernel).logits_type(method) if method else "either",
    )
    return Call(build, spec, setup, gpus.of_device(device))


def defects_met(call: Call, in_bf16: frozenset[str]) -> list[Defect]:
    """Those that give a wrong row, a fault or a hang, and that passing on does not remedy."""
    return [
        each
        for each in DEFECTS.values()
        if each.effect not in (Effect.NONE, Effect.RAISES)
        and each.action not in (Action.ROUTINE, Action.CHECK)
        and each.remedy not in _APPLIED
        and _SPARE_BF16.get(each.id) not in in_bf16
        and _is_known(each, call)
    ]


def _is_known(defect: Defect, call: Call) -> bool:
    """A method that came after our tables has no tiers in them, and no known defect."""
    is_new_method = call.native() and call.setup.method not in call.features.limits
    if is_new_method and defect.action is Action.ROUTE_OUTSIDE:
        return False
    return bool(defect.present_in(call.features) and defect.spoils(call))


def _kernel(function: str, x: Tensor, quantization: object) -> Kernel:
    if function.startswith(kernels.NVFP4.stem):
        by_input = {torch.uint8: kernels.NVFP4, torch.bfloat16: kernels.MXFP4_BF16}
        return by_input.get(x.dtype, kernels.MXFP4)
    if quantization == Fp8QuantizationType.MxFp8:
        return kernels.MXFP8
    return next(each for each in kernels.KERNELS.values() if function.startswith(each.stem))


def _method(value: object) -> str:
    """An integer means what it does to this build, which is the one that will read it."""
    if isinstance(value, enum.Enum):
        return value.name
    numbers: Mapping[str, int] = features.probe().enums.get("RoutingMethodType", {})
    return next((name for name, number in numbers.items() if number == value), repr(value))
