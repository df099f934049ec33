"""The config keys that decide an expert layer's arithmetic, and how publishers spell them."""

from collections.abc import Mapping
from dataclasses import replace

from fi_compat.models.section import Section

EXPERTS, TOP_K, WIDTH = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
SCORE, NORM, SCALE = "scoring_func", "norm_topk_prob", "routed_scaling_factor"
GROUPS, BIASED = ("n_group", "topk_group"), "use_routing_bias"
ALPHA, BETA, LIMIT = "swiglu_alpha", "swiglu_beta", "swiglu_limit"
LATENT = "moe_latent_size"
LIMITS_BY_LAYER = "swiglu_limits", "expert_swiglu_limit_list"
"""Step's spelling and Ling's. Each family that has such a list reads only its own."""

SPELLINGS: dict[str, tuple[str, ...]] = {
    EXPERTS: ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    TOP_K: ("num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"),
    "hidden_size": (),
    WIDTH: (),
    LATENT: ("routed_expert_hidden_size",),
    "num_hidden_layers": (),
    SCORE: (
        "score_func",
        "score_function",
        "expert_selection_fn",
        "moe_gate_act",
        "moe_router_activation",
        "moe_router_activation_func",
    ),
    NORM: ("moe_renormalize", "route_norm", "norm_expert_weight", "moe_normalize_expert_weights"),
    SCALE: (
        "route_scale",
        "router_scaling_factor",
        "moe_routed_scaling_factor",
        "moe_router_scaling_factor",
    ),
    "n_group": ("num_expert_group", "num_expert_groups"),
    "topk_group": ("num_limited_groups",),
    BIASED: ("use_expert_bias", "use_moe_router_bias", "moe_router_enable_expert_bias"),
    ALPHA: (),
    BETA: (),
    LIMIT: (),
}
"""Every spelling counts in every family, so that none can be overlooked."""


def respelled(config: Section, own: Mapping[str, str]) -> Section:
    """Put each value under our key. `own` gives a family's spellings, which replace the others."""
    values, spelled = dict(config.values), {}
    for key, others in SPELLINGS.items():
        names = (own[key],) if key in own else (key, *others)
        given = {name: _of_all_layers(config, name) for name in names if name in config}
        spelled[key], values[key] = next(iter(given.items()), (names[0], None))
        for name, value in given.items():
            if value != values[key]:
                raise config.error(spelled[key], f"{name} is {value}, and the two must agree")
        if config.values.keys().isdisjoint(names):  # A null stays, to be told from this.
            del values[key]
    return replace(config, values=values, spelled=spelled)


def replaced(config: Section, others: Mapping[str, str]) -> Section:
    """Put the values of `others` under our keys. One that is absent or 0 replaces nothing."""
    given = {key: other for key, other in others.items() if config.values.get(other)}
    values = {key: config.values[other] for key, other in given.items()}
    return replace(config, values={**config.values, **values}, spelled={**config.spelled, **given})


def _of_all_layers(config: Section, key: str) -> object:
    """Hunyuan repeats a value for each layer."""
    value = config.values[key]
    if not isinstance(value, list | tuple) or not value:
        return value
    if any(each != value[0] for each in value):
        raise config.refusal(key, "only a value that is the same in all layers is supported")
    return value[0]
