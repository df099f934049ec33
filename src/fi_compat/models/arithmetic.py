"""Reads a model's routing and activation from its config, as its family says. Never guesses."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

from fi_compat.errors import InputError, UnsupportedModelError, shown
from fi_compat.models.families import BUILT_IN, Family
from fi_compat.models.keys import (
    ALPHA,
    BETA,
    BIASED,
    GROUPS,
    LATENT,
    LIMIT,
    LIMITS_BY_LAYER,
    NORM,
    SCALE,
    SCORE,
    TOP_K,
)
from fi_compat.models.section import Section
from fi_compat.spec import Routing
from fi_compat.spec.activations import SWIGLU, Activation, GeGLU, ReLU2, SwiGLU, SwiGLUStep

_ON_INPUT = "moe_apply_router_weight_on_input"
_SCORES: dict[str, Literal["softmax", "sigmoid", "sqrt-softplus"]] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "sqrtsoftplus": "sqrt-softplus",
}
# What each key is where a family says nothing else.
_PLAIN_ROUTING: dict[str, object] = {
    SCORE: "softmax",
    NORM: True,
    SCALE: 1.0,
    **dict.fromkeys(GROUPS, 1),
    _ON_INPUT: False,
    "moe_router_logit_softcapping": 0,
    "zero_expert_num": 0,
}
_PLAIN_EXPERTS: dict[str, object] = {ALPHA: 1.0, BETA: 0.0, LIMIT: None, LATENT: None}
_NEEDED_IF_READ = NORM, SCALE, *GROUPS, "topk_method", BIASED, ALPHA, BETA, LIMIT

_ACTIVATION_KEYS = "hidden_act", "hidden_activation", "mlp_hidden_act"
_ACTIVATION_NAMES: dict[type[Activation], tuple[str, ...]] = {
    SwiGLU: ("silu", "swish", "swigluoai"),
    GeGLU: ("gelu_pytorch_tanh", "gelu_new"),
    ReLU2: ("relu2",),
}
_OTHER_GATINGS = {
    "mlp_gate_softcap": "caps the gate with tanh",
    "mlp_up_softcap": "caps up with tanh",
}


class Activations(NamedTuple):
    """Those of a model's layers."""

    usual: Activation
    others: tuple[tuple[int, Activation], ...] = ()
    """By the layer's number. The MTP layers' numbers follow the main stack's."""

    def of(self, layer: int) -> Activation:
        return next((each for number, each in self.others if number == layer), self.usual)

    def among(self, layers: Sequence[int]) -> list[Activation]:
        """Each once."""
        return [*dict.fromkeys(map(self.of, layers))] or [self.usual]


def variant(config: Section, family: Family) -> Family:
    if family.unless is None or config.word(family.unless[0], "") != family.unless[1]:
        return family
    other = family.unless[2]
    return replace(family, reads=(*family.reads, *other.reads)).given(**other.values)


def routing_objections(
    config: Section, family: Family, name: str
) -> Iterator[UnsupportedModelError]:
    known = _PLAIN_ROUTING | {BIASED: family.bias is not None}
    if not family.hash_layers:
        known["num_hash_layers"] = 0
    if config.values.get("n_group") == config.values.get("topk_group"):  # All groups are kept.
        known = {key: value for key, value in known.items() if key not in GROUPS}
    yield from _contradictions(config, family, known, f"{name}'s routing")
    methods = ["noaux_tc" if family.bias else "greedy"]
    methods += ["group_limited_greedy"] * ("topk_method" in family.reads)
    if config.word("topk_method", methods[0]) not in methods:
        known_for = " or ".join(methods)
        yield config.refusal("topk_method", f"{name}'s routing is only known for {known_for}")


def activation_objections(
    config: Section, family: Family | None, name: str
) -> Iterator[UnsupportedModelError]:
    """Without a family, object only to what no family has."""
    ours = [each for names in _ACTIVATION_NAMES.values() for each in names]
    for key in filter(config.__contains__, _ACTIVATION_KEYS):
        if config.word(key) not in ours:
            yield config.refusal(key, "that activation is not SwiGLU, GeGLU with tanh, or ReLU²")
        elif family and config.word(key) not in (names := _names(family)):
            yield config.refusal(key, f"{name}'s activation is only known for {names[0]}")
    for key, effect in _OTHER_GATINGS.items():
        if _is_set(config, key):
            yield config.refusal(key, f"an activation that {effect} is not supported")
    if family is None:
        return
    yield from _contradictions(config, family, _PLAIN_EXPERTS, f"{name}'s expert arithmetic")
    for key in LIMITS_BY_LAYER:
        if key == family.step_limits or not _is_set(config, key):
            continue
        # vLLM's EXAONE clamps before SiLU under the key with which Step caps after it.
        reason = f"whether {name} applies such limits before SiLU, after it or at all is not known"
        if family.step_limits:
            reason = f"{name} lists its limits under {family.step_limits}"
        yield config.refusal(key, reason)


def _is_set(config: Section, key: str) -> bool:
    value = config.values.get(key)
    return any(value) if isinstance(value, list | tuple) else bool(value)


def _names(family: Family) -> tuple[str, ...]:
    names = _ACTIVATION_NAMES[family.activation]
    return tuple(each for each in names if each != "swigluoai" or BETA in family.values)


def _contradictions(
    config: Section, family: Family, plain: dict[str, object], subject: str
) -> Iterator[UnsupportedModelError]:
    for key, usual in plain.items():
        only = family.values.get(key, usual)
        if key not in family.reads and not config.is_absent_or(key, only):
            known = "without it" if only is None else f"for {json.dumps(only)}"
            yield config.refusal(key, f"{subject} is only known {known}")


def completed(config: Section, family: Family, name: str) -> Section:
    """Fill in what the family knows, and refuse where a value would have to be guessed."""
    plain = _PLAIN_ROUTING | _PLAIN_EXPERTS | {BIASED: family.bias is not None}
    fixed = {key: family.values.get(key, plain[key]) for key in plain.keys() - set(family.reads)}
    defaults = {key: value for key, value in family.values.items() if key not in config}
    if name in BUILT_IN:
        # A null may ask for the default, or switch the step off. Those differ for these keys.
        for key in {NORM, ALPHA, LIMIT}.intersection(config.values):
            defaults.pop(key, None)
        # Engines differ over how many groups to keep, where a config only says how many there are.
        if not config.is_absent_or("n_group", 1):
            defaults.pop("topk_group", None)
    config = replace(config, values={**config.values, **defaults, **fixed})
    needed = [key for key in _NEEDED_IF_READ if key in family.reads]
    if lacking := [config.state(key) for key in needed if key not in config]:
        raise InputError(
            f"{config.origin}: {', and '.join(lacking)}. That changes what {name}'s experts "
            "compute, and no default is certain. Add to the config, or to a local copy of it, what "
            "the model's publisher gives in the original config.json."
        )
    return config


def routing_of(config: Section, family: Family, experts: int) -> Routing:
    """`config` is `completed`."""
    method = config.word("topk_method") if "topk_method" in family.reads else None
    count, kept = map(config.integer, GROUPS) if method != "greedy" else (1, 1)
    if kept > count:
        raise config.error("topk_group", f"expected at most n_group, which is {count}")
    if experts % count:
        raise config.error("n_group", f"expected a divisor of the {experts} experts")
    routing = Routing(
        _SCORES[config.word(SCORE)],
        config.integer(TOP_K),
        config.flag(NORM),
        config.number(SCALE),
        count,
        kept,
        (family.bias or "scores") if config.flag(BIASED) else None,
        config.flag(_ON_INPUT),
    )
    if routing.top_k > (among := experts // count * kept):
        raise config.error(TOP_K, f"the router chooses among only {among} experts")
    if routing.weight_on_input and routing != Routing("sigmoid", 1, weight_on_input=True):
        raise config.refusal(TOP_K, "Llama 4's routing is only known for 1, with no other option")
    if routing.score == "sqrt-softplus" and (routing.grouped or not routing.renormalize):
        raise config.refusal(SCORE, "that routing is only known renormalised and without groups")
    return routing


def activations_of(config: Section, family: Family) -> Activations:
    """`config` is `completed`."""
    usual, key = _usual_activation(config, family), family.step_limits
    if key is None or not _is_set(config, key):
        return Activations(usual)
    if usual != SWIGLU:
        raise config.refusal(key, f"a limit after SiLU is not known together with {usual}")
    limits, depth = config.items(key), config.integer("num_hidden_layers")
    if len(limits) < depth:  # Some engines then leave the last layers plain, and others stop.
        raise config.error(key, f"expected an entry for each of the {depth} layers")
    stepped = []
    for layer, limit in enumerate(limits):
        if limit is None or limit == 0:
            continue
        try:
            stepped.append((layer, SwiGLUStep(cast(float, limit))))
        except InputError:
            expected = "expected a finite number above zero, or 0 or null for no limit"
            raise config.error(key, f"layer {layer} has {shown(limit)}, {expected}") from None
    return Activations(usual, tuple(stepped))


def _usual_activation(config: Section, family: Family) -> Activation:
    has_limit = LIMIT in config or LIMIT in family.reads
    limit = config.number(LIMIT) if has_limit else None
    for key in (ALPHA, LIMIT) if has_limit else (ALPHA,):
        if config.number(key) <= 0:
            raise config.error(key, "expected a number above zero")
    swiglu = SwiGLU(config.number(ALPHA), config.number(BETA), limit)
    if family.activation is SwiGLU:
        return swiglu
    for key in {ALPHA, BETA, LIMIT}.intersection(family.reads):
        raise config.refusal(key, f"the activation is {family.activation.__name__}, without it")
    return family.activation()
