"""Makes one call to FlashInfer, in the way that one call setup prescribes.

Arguments go by keyword, since releases move them. The exception saves host time: the block
function's go by position, as far as the probe has seen them in an order that we can fill.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from fi_compat.backends.base import Extra
from fi_compat.backends.trtllm.notes import tuning_warnings
from fi_compat.errors import warn_once
from fi_compat.features import Features
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec, round_up
from fi_compat.spec.activations import Activation, GeGLU, SwiGLU
from fi_compat.tensors import ExpertTensors
from fi_compat.versions import library
from fi_compat.versions.assumptions import holds
from fi_compat.versions.trtllm import kernels, route_map, routing_methods
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.defect import Call
from fi_compat.versions.trtllm.kernels import ACTIVATION_TYPES
from fi_compat.versions.trtllm.remedies import Remedy
from fi_compat.versions.trtllm.tactics import Guard
from fi_compat.versions.trtllm.tiles import ANY_TILE, STATIC_TILE, TileRule, Work

# In synthetic logits, spare columns and unchosen experts both have a sigmoid of zero. This bias
# makes the spare columns win.
_SPARE_BIAS = 2.0**-14
_BLOCK_MAJOR_K = 2
_GATED_ACT_TYPES: dict[type[Activation], int] = {GeGLU: 1}
_MOST_TOKENS_WITH_PDL = 8192  # pdl-stall. SGLang draws the line here too.
_TILES = 8, 16, 32, 64, 128, 192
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
        self, features: Features, spec: LayerSpec, setup: CallSetup, device: torch.device
    ) -> None:
        self._function = library.function(setup.function)
        self._parameters = frozenset(features.parameters[setup.function])
        self._takes_scale = not setup.kernel.static_input
        scales = {**setup.kernel.scales, **setup.kernel.optional_scales}
        self._scales = [(name, operator.attrgetter(at)) for name, at in scales.items()]
        self._as_fp8 = setup.kernel.takes_fp4 and not spec.format.global_scale
        terms = (kernels.TERMS[name] for name in spec.terms)
        self._terms = [(name, operator.attrgetter(at)) for name, at in terms]
        self._first = "topk_ids" if setup.kind == "packed" else "routing_logits"
        self._fixed = _fixed_arguments(features, spec, setup, device)
        self._biased = setup.kind == "native" and spec.routing.bias is not None
        self._writes_output = "output" in self._parameters
        self._untuned = Remedy.NO_TUNING in setup.remedies
        self._trims = Remedy.TRIM_CACHE in setup.remedies
        self._rule, self._setup = TileRule.of(setup.remedies, setup.kernel), setup
        self._lengthens_map = Remedy.SPARE_ELEMENT in setup.remedies
        self._weight_rows = min(spec.hidden, spec.intermediate)
        self._load = self._guard = None
        if holds(features, "tile-argument-used"):
            self._load = spec.routing.top_k / setup.rows / spec.num_experts
        elif self._lengthens_map or self._rule != ANY_TILE:
            self._guard = Guard(self._rule, self._lengthens_map)
        if self._load is None and "tile_tokens_dim" in self._parameters:
            self._fixed["tile_tokens_dim"] = None  # It is ignored, and any other value warns.
            self._parameters -= {"tile_tokens_dim"}
        self._never_pdl = Remedy.NO_PDL in setup.remedies
        is_special = self._untuned or self._trims or self._never_pdl or self._load or self._terms
        self._is_plain = not is_special
        self._tuner = library.tuner()
        self._if_tuned = () if self._untuned else (*tuning_warnings(Call(features, spec, setup)),)
        order = self._first, *_TENSORS, *_SIZES, "local_num_experts", "routed_scaling_factor"
        self._in_order: tuple[object, ...] | None = None
        self._then: tuple[object, ...] = ()
        if tuple(features.parameters[setup.function][:16]) == order:
            names = "routing_bias", *_SIZES, "routed_scaling_factor"
            self._in_order = tuple(self._fixed.pop(name) for name in names)
            following = features.parameters[setup.function][16:]
            self._then = tuple(map(self._fixed.pop, takewhile(self._fixed.__contains__, following)))
        for name, value in vars(spec.hints).items():
            if value is not None and name in self._parameters:
                self._fixed[name] = value

    def __call__(
        self,
        tensors: ExpertTensors,
        experts: int,
        x: Tensor,
        x_scale: Tensor | None,
        table: Tensor,
        out: Tensor | None,
        extra: Extra,
    ) -> Tensor | Sequence[Tensor]:
        """`extra` may hold hints that this build has no use for. The plan has vetted the rest."""
        (first, second, router_bias, _), arguments = tensors, self._fixed
        if self._if_tuned and self._tuner.is_tuning_mode:
            for note in self._if_tuned:
                warn_once(str(note))
        is_long = x.shape[0] > _MOST_TOKENS_WITH_PDL
        leading: tuple[object, ...] = ()
        if self._in_order:
            bias, columns, top_k, groups, kept, inner, offset, scale = self._in_order
            leading = (
                table, router_bias if self._biased else bias, x, x_scale,
                first.values, first.scale, second.values, second.scale,
                columns, top_k, groups, kept, inner, offset, experts, scale, *self._then,
            )  # fmt: skip
            if self._is_plain and out is None and not extra and not is_long:
                if self._guard is None:
                    return self._function(*leading, **arguments)
                return self._guard.run(
                    self._setup.columns, partial(self._function, *leading, **arguments)
                )
        arguments = arguments.copy()
        if not leading:
            arguments[self._first] = table
            arguments["local_num_experts"] = experts
            arguments["hidden_states"] = x
            arguments["gemm1_weights"] = first.values
            arguments["gemm2_weights"] = second.values
            for name, find in self._scales:
                arguments[name] = find(tensors)
            if self._takes_scale:
                arguments["hidden_states_scale"] = x_scale
            if self._biased:
                arguments["routing_bias"] = router_bias
            if self._as_fp8:
                for name in ("hidden_states_scale", "gemm1_weights_scale", "gemm2_weights_scale"):
                    if isinstance(scales := arguments[name], Tensor):
                        arguments[name] = scales.view(fp8.DTYPE)
        for name, find in self._terms:
            arguments[name] = find(tensors)
        if out is not None and self._writes_output:
            arguments["output"] = out
        if extra:
            for name, value in extra.items():
                if name in self._parameters:
                    arguments[name] = value
        if self._never_pdl or (is_long and "enable_pdl" not in arguments):
            arguments["enable_pdl"] = False
        if self._trims:
            library.trim_tuner_cache()
        call = partial(self._function, *leading, **arguments)
        if self._load is not None:
            call = partial(self._with_tile_argument, call, len(x), experts, self._load)
        elif self._guard is not None:
            call = partial(self._guard.run, self._setup.columns, call)
        if self._untuned:
            with library.untuned():
                return call()
        return call()

    def _with_tile_argument(
        self, call: Callable[..., Tensor | Sequence[Tensor]], rows: int, experts: int, load: float
    ) -> Tensor | Sequence[Tensor]:
        """0.4.1 has kernels for tiles of 8 to 64 rows. Leave room for uneven routing."""
        work = Work(rows * self._setup.top_k, self._setup.columns, experts, self._weight_rows)
        tile = next((tile for tile in (8, 16, 32) if 1.3 * load * rows <= tile), 64)
        tile = tile if self._rule.allows_untuned(tile, work) else 32
        with route_map.lengthened(self._lengthens_map and route_map.may_end_a_page(work, [tile])):
            return call(tile_tokens_dim=tile)


def sizes_for_every_tile(features: Features, spec: LayerSpec, setup: CallSetup) -> list[int]:
    """Batch sizes at which an untuned call takes each of the larger tiles.

    FlashInfer takes the largest tile that is smaller than an expert's average load.
    """
    load = setup.top_k * setup.rows / setup.slice_size
    if holds(features, "tile-argument-used"):
        load = spec.routing.top_k / spec.num_experts
    longest = min(spec.hints.longest_batch, setup.max_tokens)
    tiles = (tile for tile in _TILES if tile < setup.kernel.widest_tile)
    loads = [1.25 * tile for tile in tiles]
    if Remedy.NO_TILE_64 in setup.remedies:
        work = Work(0, setup.columns, setup.slice_size, min(spec.hidden, spec.intermediate))
        loads.append(max(1.25 * STATIC_TILE, work.load_that_fills_the_gpu))
    return sorted({min(math.ceil(each / load), longest) for each in loads})


def _fixed_arguments(
    features: Features, spec: LayerSpec, setup: CallSetup, device: torch.device
) -> dict[str, object]:
    native = setup.kind == "native"
    intermediate = spec.intermediate if spec.drop_in else round_up(spec.intermediate, BLOCK)
    arguments: dict[str, object] = {
        "routing_bias": None,
        "num_experts": setup.columns,
        "top_k": setup.top_k,
        "n_group": setup.groups[0],
        "topk_group": setup.groups[1],
        "intermediate_size": intermediate,
        "local_expert_offset": setup.offset,
        "routed_scaling_factor": spec.routing.scale if native else 1.0,
        "routing_method_type": features.enums["RoutingMethodType"][setup.method],
    }
    if setup.method in routing_methods.SCALED:
        bias = torch.zeros(setup.columns, dtype=torch.bfloat16, device=device)
        if not native:
            bias[setup.slice_size :].fill_(_SPARE_BIAS)
        arguments["routing_bias"] = bias
    kernel = setup.kernel
    if "weight_layout" in kernel.own:
        layout = spec.layout if spec.drop_in else setup.layout
        arguments["use_shuffled_weight"] = bool(layout.shuffle)
        arguments["weight_layout"] = _BLOCK_MAJOR_K if layout.blocked else 0
    if "use_routing_scales_on_input" in kernel.own:
        arguments["use_routing_scales_on_input"] = native and spec.routing.weight_on_input
    arguments |= {name: None for name in kernels.FP4_EXTRAS if name in kernel.own}
    for name, place in kernel.members.items():
        if name in features.parameters[setup.function]:
            arguments[name] = library.member(*place)
    # SwiGLU is left as the default, since its name and number changed in 0.6.3.
    parameters, member = features.parameters[setup.function], ACTIVATION_TYPES[spec.activation]
    if "gated_act_type" in parameters and spec.activation is not SwiGLU:
        arguments["gated_act_type"] = _GATED_ACT_TYPES[spec.activation]
    elif "activation_type" in parameters and Remedy.ENUM_MEMBER in setup.remedies:
        arguments["activation_type"] = library.member("ActivationType", member)
    elif spec.activation is not SwiGLU:
        arguments["activation_type"] = features.enums["ActivationType"][member]
    return arguments
