"""Makes one call to FlashInfer, in the way that one route prescribes.

Arguments go by keyword, since releases move them. The exception saves host time: the block kernel's
first 16 go by position, where the probe has seen them in the expected order.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fi_compat.backends.pack import Pack
from fi_compat.features import Features
from fi_compat.spec import BLOCK, FLASHINFER_BLOCK, LayerSpec, round_up
from fi_compat.versions import kernels, library, methods
from fi_compat.versions.defects import UNTUNED
from fi_compat.versions.route import Route

# Lifts spare columns just above the experts not chosen, whose sigmoid is also zero.
_SPARE_BIAS = 2.0**-14
_BLOCK_MAJOR_K = 2
_TENSORS = (
    *("routing_bias", "hidden_states", "hidden_states_scale"),
    *("gemm1_weights", "gemm1_weights_scale", "gemm2_weights", "gemm2_weights_scale"),
)
_SIZES = (
    "num_experts",
    "top_k",
    "n_group",
    "topk_group",
    "intermediate_size",
    "local_expert_offset",
)


class Caller:
    def __init__(
        self, features: Features, spec: LayerSpec, route: Route, device: torch.device
    ) -> None:
        self._function = library.function(route.function)
        self._parameters = frozenset(features.parameters[route.function])
        self._takes_scale = route.kernel != "per-tensor"
        self._scales = [(n, Pack._fields.index(f)) for n, f in kernels.SCALES[route.kernel].items()]
        self._first = "topk_ids" if route.kind == "packed" else "routing_logits"
        self._fixed = _fixed_arguments(features, spec, route, device)
        self._biased = route.kind == "native" and spec.routing.bias is not None
        self._writes_output = "output" in self._parameters
        self._untuned = not UNTUNED.isdisjoint(route.remedies)
        self._trims = "tuner-cache-grows" in route.remedies
        self._load = None
        if features.markers.get("tile-argument-used"):
            self._load = spec.routing.top_k / route.rows / spec.num_experts
        elif "tile_tokens_dim" in self._parameters:
            self._fixed["tile_tokens_dim"] = None  # These builds warn about any other value.
            self._parameters -= {"tile_tokens_dim"}
        order = self._first, *_TENSORS, *_SIZES, "local_num_experts", "routed_scaling_factor"
        self._in_order: tuple[object, ...] | None = None
        if route.kernel == "block" and tuple(features.parameters[route.function][:16]) == order:
            names = "routing_bias", *_SIZES, "routed_scaling_factor"
            self._in_order = tuple(self._fixed.pop(name) for name in names)

    def __call__(
        self,
        pack: Pack,
        experts: int,
        x: Tensor,
        x_scale: Tensor | None,
        table: Tensor,
        out: Tensor | None,
        extra: Mapping[str, object] | None,
    ) -> Tensor | Sequence[Tensor]:
        """`extra` may hold hints that this build has no use for. The plan has vetted the rest."""
        arguments = self._fixed.copy()
        leading: tuple[object, ...] = ()
        if self._in_order:
            bias, columns, top_k, groups, kept, inner, offset, scale = self._in_order
            leading = (
                table, pack.bias if self._biased else bias, x, x_scale,
                pack.w1, pack.s1, pack.w2, pack.s2,
                columns, top_k, groups, kept, inner, offset, experts, scale,
            )  # fmt: skip
        else:
            arguments[self._first] = table
            arguments["local_num_experts"] = experts
            arguments["hidden_states"] = x
            arguments["gemm1_weights"] = pack.w1
            arguments["gemm2_weights"] = pack.w2
            for name, field in self._scales:
                arguments[name] = pack[field]
            if self._takes_scale:
                arguments["hidden_states_scale"] = x_scale
            if self._biased:
                arguments["routing_bias"] = pack.bias
        if out is not None and self._writes_output:
            arguments["output"] = out
        if self._load is not None:
            arguments["tile_tokens_dim"] = _tile(self._load * len(x))
        if extra:
            for name, value in extra.items():
                if name in self._parameters:
                    arguments[name] = value
        if self._trims:
            library.trim_tuner_cache()
        if self._untuned:
            with library.untuned():
                return self._function(*leading, **arguments)
        return self._function(*leading, **arguments)


def _tile(tokens_per_expert: float) -> int:
    """0.4.1 has kernels for tiles of 8 to 64 rows. Leave room for uneven routing."""
    return next((tile for tile in (8, 16, 32) if 1.3 * tokens_per_expert <= tile), 64)


def _fixed_arguments(
    features: Features, spec: LayerSpec, route: Route, device: torch.device
) -> dict[str, object]:
    native, layout = route.kind == "native", spec.given_layout
    arguments: dict[str, object] = {
        "routing_bias": None,
        "num_experts": route.columns,
        "top_k": route.top_k,
        "n_group": route.groups[0],
        "topk_group": route.groups[1],
        "intermediate_size": spec.intermediate if layout else round_up(spec.intermediate, BLOCK),
        "local_expert_offset": route.offset,
        "routed_scaling_factor": spec.routing.scale if native else 1.0,
        "routing_method_type": features.enums["RoutingMethodType"][route.method],
    }
    if route.method in methods.SCALED:
        bias = torch.zeros(route.columns, dtype=torch.bfloat16, device=device)
        if not native:
            bias[route.slice_size :].fill_(_SPARE_BIAS)
        arguments["routing_bias"] = bias
    if route.kernel == "block":
        layout = layout or FLASHINFER_BLOCK
        arguments["use_shuffled_weight"] = bool(layout.shuffle)
        arguments["weight_layout"] = _BLOCK_MAJOR_K if layout.blocked else 0
    elif route.kernel == "mxfp8":
        arguments["use_shuffled_weight"], arguments["weight_layout"] = True, 0
        arguments["fp8_quantization_type"] = library.member("Fp8QuantizationType", "MxFp8")
    elif route.kernel == "nvfp4":
        # The activation is left at its default, SwiGLU, whose name and number changed in 0.6.3.
        arguments |= dict.fromkeys(kernels.FP4_EXTRAS)
        if "hidden_states_scale_layout" in features.parameters[route.function]:
            arguments["hidden_states_scale_layout"] = library.member("SfLayout", "layout_linear")
    else:
        arguments["use_routing_scales_on_input"] = native and spec.routing.weight_on_input
    has_activation = "activation_type" in features.parameters[route.function]
    if has_activation and "activation-type-needs-enum" in route.remedies:
        arguments["activation_type"] = library.member("ActivationType", "Swiglu")
    return arguments
