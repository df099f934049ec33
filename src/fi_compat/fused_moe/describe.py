"""Reads a drop-in call's arguments into the planner's description, and checks them."""

import dataclasses
import enum
from typing import NamedTuple

import torch

from fi_compat import checks
from fi_compat.errors import InputError, MisreadInputError, UnsupportedError, warn_once
from fi_compat.fused_moe.enums import RoutingMethodType, WeightLayout, by_name
from fi_compat.numerics import codecs, fp8
from fi_compat.routers import selection
from fi_compat.spec import BLOCK, LayerSpec, Layout, Routing
from fi_compat.spec.activations import Activation, SwiGLU
from fi_compat.tensors import ExpertTensors
from fi_compat.versions.trtllm import routing_methods
from fi_compat.versions.trtllm.kernels import RESHAPING, Kernel, for_layer

_FP32 = (torch.float32,)
_LLAMA4 = RoutingMethodType.Llama4.value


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
    kernel: Kernel


class Arithmetic(NamedTuple):
    activation: type[Activation] = SwiGLU
    terms: frozenset[str] = frozenset()


PLAIN = Arithmetic()


def layer_spec(
    settings: Settings,
    arithmetic: Arithmetic,
    tensors: ExpertTensors,
    hidden: int,
    options: frozenset[str],
) -> LayerSpec:
    experts = checks.integer("num_experts", settings.num_experts, least=1)
    local = checks.integer("local_num_experts", settings.local_num_experts, least=1)
    offset = checks.integer("local_expert_offset", settings.local_expert_offset, least=0)
    if offset + local > experts:
        raise InputError(
            f"local_expert_offset={offset} and local_num_experts={local} reach past "
            f"num_experts={experts}."
        )
    kernel = settings.kernel
    spec = LayerSpec(
        kernel.format,
        experts,
        local,
        offset,
        hidden,
        checks.integer("intermediate_size", settings.intermediate_size, least=1),
        routing_of(settings, has_bias=tensors.router_bias is not None),
        static_scales=kernel.format.calibrated,
        layout=_block_layout(settings) if kernel.block_scaled else kernel.layout,
        drop_in=True,
        options=options,
        activation=arithmetic.activation,
        terms=arithmetic.terms,
        float_input=kernel.float_input,
    )
    selection.check_fit(spec.routing, experts)
    if spec.routing.bias:
        bias, device = tensors.router_bias, tensors.device
        checks.tensor("routing_bias", bias, checks.FLOATS, (experts,), "[num_experts]", device)
    check_weights(spec, tensors)
    return spec


def _block_layout(settings: Settings) -> Layout:
    layout = by_name(WeightLayout, "weight_layout", settings.weight_layout)
    if layout is WeightLayout.MajorMn:
        raise UnsupportedError(
            "weight_layout is MajorMn, which no FlashInfer release has an FP8 kernel for. "
            "Use MajorK or BlockMajorK."
        )
    shuffle = 16 if settings.use_shuffled_weight else 0
    return Layout(up_first=True, shuffle=shuffle, blocked=layout is WeightLayout.BlockMajorK)


def routing_of(settings: Settings, has_bias: bool) -> Routing:
    _check_llama4(settings)
    on_input = bool(settings.weight_on_input)
    top_k = checks.integer("top_k", settings.top_k, least=1)
    factor = settings.routed_scaling_factor
    scale = 1.0 if factor is None else checks.finite("routed_scaling_factor", factor)
    if settings.pre_routed:
        if scale != 1:
            warn_once(
                f"routed_scaling_factor={scale} is not applied to pre-routed weights, here as in "
                "FlashInfer. Multiply the weights by it, if they do not include it yet."
            )
        return Routing("custom", top_k, weight_on_input=on_input)

    method = by_name(RoutingMethodType, "routing_method_type", settings.routing_method_type).name
    normalize = bool(settings.norm_topk_prob)
    groups = _groups(settings, method)
    routing = routing_methods.routing_of(method, top_k, groups, scale, has_bias, normalize)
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
    return dataclasses.replace(routing, weight_on_input=on_input)


def _check_llama4(settings: Settings) -> None:
    """The per-tensor launcher goes by the method for the input, and by the flag for the output."""
    method = settings.routing_method_type
    is_llama4 = method.name == "Llama4" if isinstance(method, enum.Enum) else method == _LLAMA4
    if is_llama4 and settings.kernel.weights_the_input and not settings.weight_on_input:
        raise MisreadInputError(
            "routing_method_type is Llama4, which weights the expert's input, but "
            "use_routing_scales_on_input is False, which weights its output. Pass True for "
            "Llama 4, or Sigmoid routing to weight the output. In SGLang, set "
            "FI_COMPAT_PLUGIN=rebind, which reads the answer from the layer."
        )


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


def check_weights(spec: LayerSpec, tensors: ExpertTensors) -> None:
    if not RESHAPING.isdisjoint(spec.options):
        return
    kernel = for_layer(spec)
    experts, hidden, inner, format = spec.local_experts, spec.hidden, spec.intermediate, spec.format
    across, within = kernel.layout_multiples
    if not spec.activation.gated:  # The first matrix is then half as tall.
        within = min(2 * within, BLOCK)
    if hidden % across or inner % within:
        raise InputError(
            f"hidden_states holds {hidden} values per token and intermediate_size is {inner}; this "
            f"layout expects multiples of {across} and {within}. Pad the weights with zeros."
        )
    sizes = {"first": (spec.first_rows, hidden), "second": (hidden, inner)}
    ungated = "" if spec.activation.gated else ", an activation_type with no gate"
    meaning = f"from local_num_experts, intermediate_size, hidden_states{ungated} and the layout"
    for number, (side, (rows, columns)) in enumerate(sizes.items(), start=1):
        depth, values = columns // format.values_per_byte, getattr(tensors, side).values
        shape = (depth // BLOCK, rows, BLOCK) if spec.layout.blocked else (rows, depth)
        types, name = (codecs.value_type(format),), f"gemm{number}_weights"
        checks.tensor(name, values, types, (experts, *shape), meaning, tensors.device)
    for name, place in {**kernel.scales, **kernel.optional_scales}.items():
        (side, field), tile = place.split("."), format.weight_scale
        scale = getattr(getattr(tensors, side), field)
        if scale is None and name in kernel.optional_scales:
            continue
        if field != "scale":
            checks.tensor(name, scale, _FP32, (experts,), "[local_num_experts]", tensors.device)
            continue
        grid = tile.grid(*sizes[side])[: 2 if tile.columns else 1]
        per = f"{tile.rows} x {tile.columns} values" if tile.columns else "row"
        types = (fp8.DTYPE if kernel.takes_fp4 else codecs.scale_type(format),)
        checks.tensor(name, scale, types, (experts, *grid), f"a scale per {per}", tensors.device)
