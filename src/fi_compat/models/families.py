"""How each family of models routes, as transformers' own MoE blocks do.

A key that the family's router reads must be there. A routing key that it does not read must agree
with what it does, since engines differ over which of the two wins.
"""

from collections.abc import Callable
from typing import NamedTuple

from fi_compat.models.section import Section
from fi_compat.spec import Routing


def _qwen(config: Section, top_k: int) -> Routing:
    return Routing("softmax", top_k, config.flag("norm_topk_prob"))


def _mixtral(config: Section, top_k: int) -> Routing:
    return Routing("softmax", top_k, renormalize=True)


def _deepseek_v2(config: Section, top_k: int) -> Routing:
    scale = config.number("routed_scaling_factor")
    if config.word("topk_method") == "group_limited_greedy":
        return Routing("softmax", top_k, False, scale, *_groups(config))
    return Routing("softmax", top_k, False, scale)


def _deepseek_v3(config: Section, top_k: int) -> Routing:
    renormalize, scale = config.flag("norm_topk_prob"), config.number("routed_scaling_factor")
    return Routing("sigmoid", top_k, renormalize, scale, *_groups(config), bias="scores")


def _minimax_m2(config: Section, top_k: int) -> Routing:
    return Routing("sigmoid", top_k, renormalize=True, bias="scores")


def _llama4(config: Section, top_k: int) -> Routing:
    if top_k != 1:
        raise config.error("num_experts_per_tok", "Llama 4's router is only known for 1")
    return Routing("sigmoid", 1, weight_on_input=True)


def _groups(config: Section) -> tuple[int, int]:
    count, kept = config.integer("n_group"), config.integer("topk_group")
    if kept > count:
        raise config.error("topk_group", f"expected at most n_group, which is {count}")
    return count, kept


class Family(NamedTuple):
    route: Callable[[Section, int], Routing]
    width_key: str = "moe_intermediate_size"
    """Where it is this, `intermediate_size` is the width of the dense layers."""


FAMILIES = {
    model_type: family
    for model_types, family in (
        ("qwen2_moe qwen3_moe qwen3_next qwen3_omni_moe", Family(_qwen)),
        ("qwen3_5_moe qwen3_vl_moe", Family(_mixtral)),
        ("deepseek_v2", Family(_deepseek_v2)),
        ("deepseek_v3 deepseek_v32 kimi_k2", Family(_deepseek_v3)),
        ("glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa", Family(_deepseek_v3)),
        ("llama4", Family(_llama4, "intermediate_size")),
        ("mixtral minimax", Family(_mixtral, "intermediate_size")),
        ("granitemoe granitemoeshared granitemoehybrid", Family(_mixtral, "intermediate_size")),
        ("minimax_m2", Family(_minimax_m2, "intermediate_size")),
    )
    for model_type in model_types.split()
}


def routing_of(config: Section, model_type: str, experts: int) -> Routing:
    routing = FAMILIES[model_type].route(config, config.integer("num_experts_per_tok"))
    method = "noaux_tc" if routing.bias else "greedy"
    implied: dict[str, tuple[object, ...]] = {
        "scoring_func": (routing.score,),
        "norm_topk_prob": (routing.renormalize,),
        "routed_scaling_factor": (routing.scale,),
        "use_routing_bias": (routing.bias is not None,),
        "topk_method": (method, *["group_limited_greedy"] * (model_type == "deepseek_v2")),
    }
    if config.values.get("topk_group") != config.values.get("n_group"):
        implied |= {"n_group": (routing.n_group,), "topk_group": (routing.topk_group,)}
    for key, allowed in implied.items():
        known = " or ".join(str(value).lower() for value in allowed)
        because = f"this {model_type} routing is only known for {known}. Build the router yourself"
        config.absent_or(key, *allowed, because=because)

    if experts % routing.n_group:
        raise config.error("n_group", f"expected a divisor of the {experts} experts")
    if routing.top_k > (kept := experts // routing.n_group * routing.topk_group):
        raise config.error("num_experts_per_tok", f"the router chooses among only {kept} experts")
    return routing
