"""Reads a drop-in call's arguments into the planner's description of a layer."""

import dataclasses
from typing import NamedTuple

import torch

from fi_compat import checks, selection
from fi_compat.backends.pack import Pack
from fi_compat.errors import InputError, UnsupportedError, warn_once
from fi_compat.fused_moe.enums import RoutingMethodType, WeightLayout, by_name
from fi_compat.sharding import NVFP4_GROUP
from fi_compat.spec import BLOCK, FLASHINFER_PER_TENSOR, Format, LayerSpec, Layout, Routing
from fi_compat.versions import methods

# With these, weights have other shapes or types than we know, and FlashInfer checks them itself.
_RESHAPING = {
    "activation_type",
    "fp8_quantization_type",
    "num_fused_shared_experts",
    "valid_hidden_size",
}


class Settings(NamedTuple):
    """The arguments of a call that stay the same from batch to batch, as the caller gave them."""

    pre_routed: bool
    num_experts: int
    top_k: int
    n_group: int | None
    topk_group: int | None
    intermediate_size: int
    local_expert_offset: int
    local_num_experts: int
    routed_scaling_factor: float | None
    routing_method_type: int
    norm_topk_prob: bool
    weight_on_input: bool
    use_shuffled_weight: bool
    weight_layout: int
    format: Format


def layer_spec(settings: Settings, pack: Pack, hidden: int, options: frozenset[str]) -> LayerSpec:
    experts = checks.integer("num_experts", settings.num_experts, least=1)
    local = checks.integer("local_num_experts", settings.local_num_experts, least=1)
    offset = checks.integer("local_expert_offset", settings.local_expert_offset, least=0)
    if offset + local > experts:
        raise InputError(
            f"local_expert_offset={offset} and local_num_experts={local} reach past "
            f"num_experts={experts}."
        )
    format = settings.format
    spec = LayerSpec(
        format,
        experts,
        local,
        offset,
        hidden,
        checks.integer("intermediate_size", settings.intermediate_size, least=1),
        _routing(settings, has_bias=pack.bias is not None),
        static_scales=format in ("per-tensor", "nvfp4"),
        given_layout=_block_layout(settings) if format == "block" else FLASHINFER_PER_TENSOR,
        options=options,
    )
    selection.check_fit(spec.routing, experts)
    check_tensors(spec, pack)
    return spec


def check_tensors(spec: LayerSpec, pack: Pack) -> None:
    if spec.routing.bias:
        meaning = "[num_experts]"
        checks.tensor(
            "routing_bias", pack.bias, checks.FLOATS, (spec.num_experts,), meaning, pack.w1.device
        )
    if has_known_shapes(spec):
        (_check_fp4_weights if spec.format == "nvfp4" else _check_weights)(spec, pack)


def has_known_shapes(spec: LayerSpec) -> bool:
    return _RESHAPING.isdisjoint(spec.options)


def has_known_output(spec: LayerSpec) -> bool:
    """Another activation changes the weights' shapes alone."""
    return _RESHAPING.isdisjoint(spec.options - {"activation_type"})


def _block_layout(settings: Settings) -> Layout:
    layout = by_name(WeightLayout, "weight_layout", settings.weight_layout)
    if layout is WeightLayout.MajorMn:
        raise UnsupportedError(
            "weight_layout is MajorMn, which no FlashInfer release has an FP8 kernel for. "
            "Use MajorK or BlockMajorK."
        )
    shuffle = 16 if settings.use_shuffled_weight else 0
    return Layout(up_first=True, shuffle=shuffle, blocked=layout is WeightLayout.BlockMajorK)


def _routing(settings: Settings, has_bias: bool) -> Routing:
    top_k = checks.integer("top_k", settings.top_k, least=1)
    factor = settings.routed_scaling_factor
    scale = 1.0 if factor is None else checks.finite("routed_scaling_factor", factor)
    if settings.pre_routed:
        if scale != 1:
            warn_once(
                f"routed_scaling_factor={scale} is not applied to pre-routed weights, here as in "
                "FlashInfer. Multiply the weights by it, if they do not include it yet."
            )
        return Routing("custom", top_k, weight_on_input=settings.weight_on_input)

    method = by_name(RoutingMethodType, "routing_method_type", settings.routing_method_type).name
    normalize = bool(settings.norm_topk_prob)
    groups = _groups(settings, method)
    routing = methods.routing_of(method, top_k, groups, scale, has_bias, normalize)
    if routing is None:
        raise InputError(f"routing_method_type is {method}; routing from logits needs a method.")
    if routing.bias == "logits" and not has_bias:
        raise InputError(f"routing_bias is None; {method} routing expects one.")
    if method == "Llama4" and top_k != 1:
        raise InputError(f"top_k is {top_k}; Llama4 routing expects 1.")
    ignored = {
        f"routed_scaling_factor={scale}": scale != routing.scale,
        "routing_bias": has_bias and not routing.bias,
        "norm_topk_prob=False": not normalize and routing.renormalize,
    }
    for argument in (argument for argument, is_ignored in ignored.items() if is_ignored):
        warn_once(
            f"{argument} has no effect on {method} routing, here as in FlashInfer. "
            "The routers of fi_compat.prepare can express it."
        )
    return dataclasses.replace(routing, weight_on_input=settings.weight_on_input)


def _groups(settings: Settings, method: str) -> tuple[int, int]:
    n_group = checks.integer("n_group", settings.n_group or 0, least=0)
    if n_group <= 1:
        return 1, 1
    if method != "DeepSeekV3":
        raise InputError(f"n_group is {n_group}, but {method} routing has no groups; pass None.")
    topk_group = settings.topk_group
    if topk_group is None or not 1 <= topk_group <= n_group:
        raise InputError(
            f"topk_group is {topk_group}; with n_group={n_group}, expected 1 to {n_group}. "
            "Pass the value from the model's config."
        )
    return n_group, topk_group


def _check_fp4_weights(spec: LayerSpec, pack: Pack) -> None:
    experts, hidden, inner = spec.local_experts, spec.hidden, spec.intermediate
    device = pack.w1.device
    if hidden % BLOCK or inner % 64:
        raise InputError(
            f"hidden_states holds {hidden} values per token and intermediate_size is {inner}; "
            f"swizzled scales expect multiples of {BLOCK} and 64. Pad the weights with zeros."
        )
    for name, weights, scales, rows, depth in (
        ("gemm1_weights", pack.w1, pack.s1, 2 * inner, hidden),
        ("gemm2_weights", pack.w2, pack.s2, hidden, inner),
    ):
        meaning = "two values per byte, by local_num_experts, intermediate_size and hidden_states"
        checks.tensor(name, weights, (torch.uint8,), (experts, rows, depth // 2), meaning, device)
        shape = experts, rows, depth // NVFP4_GROUP
        meaning = f"NVFP4's scale per {NVFP4_GROUP} values"
        checks.tensor(f"{name}_scale", scales, checks.FP8, shape, meaning, device)
    _check_scalars(spec, pack)


def _check_scalars(spec: LayerSpec, pack: Pack) -> None:
    experts, device = spec.local_experts, pack.w1.device
    for name, scalars in (
        ("output1_scale_scalar", pack.g1),
        ("output1_scale_gate_scalar", pack.g1_gate),
        ("output2_scale_scalar", pack.g2),
    ):
        checks.tensor(name, scalars, (torch.float32,), (experts,), "[local_num_experts]", device)


def _check_weights(spec: LayerSpec, pack: Pack) -> None:
    experts, hidden, inner = spec.local_experts, spec.hidden, spec.intermediate
    device, floats = pack.w1.device, (torch.float32,)
    multiple = BLOCK if spec.format == "block" else 16
    if hidden % max(multiple, 32) or inner % multiple:
        raise InputError(
            f"hidden_states is {hidden} wide and intermediate_size is {inner}; this layout expects "
            f"multiples of {max(multiple, 32)} and {multiple}. Pad the weights with zeros."
        )
    for name, weights, scales, rows, depth in (
        ("gemm1_weights", pack.w1, pack.s1, 2 * inner, hidden),
        ("gemm2_weights", pack.w2, pack.s2, hidden, inner),
    ):
        blocked = spec.given_layout and spec.given_layout.blocked
        shape = (experts, depth // BLOCK, rows, BLOCK) if blocked else (experts, rows, depth)
        meaning = "from local_num_experts, intermediate_size, hidden_states and weight_layout"
        checks.tensor(name, weights, checks.FP8, shape, meaning, device)
        if spec.format == "block":
            blocks = experts, rows // BLOCK, depth // BLOCK
            checks.tensor(f"{name}_scale", scales, floats, blocks, "a scale per block", device)
        elif spec.format == "per-channel":
            name = name.replace("weights", "per_channel_weight_scale")
            checks.tensor(name, scales, floats, (experts, rows), "a scale per row", device)
    if spec.format == "per-channel":
        _check_scalars(spec, pack)
    if spec.format == "per-tensor":
        for name, scalars in (
            ("output1_scales_scalar", pack.s1),
            ("output1_scales_gate_scalar", pack.s1_gate),
            ("output2_scales_scalar", pack.s2),
        ):
            checks.tensor(name, scalars, floats, (experts,), "[local_num_experts]", device)
