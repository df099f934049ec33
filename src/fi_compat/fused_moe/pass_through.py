"""Makes a call that fi_compat cannot run with FlashInfer's own function, clear of known defects.

Where FlashInfer's routing has one, our router chooses, and the other arguments go to the pre-routed
function as they are. A call that would still meet a defect is refused.
"""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_compat import checks, features
from fi_compat.backends import variables
from fi_compat.backends.external_router import ExternalRouter
from fi_compat.errors import (
    FiCompatError,
    InputError,
    KnownDefectError,
    MisreadInputError,
    WrongIfDirect,
    warn_once,
)
from fi_compat.fused_moe import defect_check, duplicates, emulation
from fi_compat.fused_moe.arguments import Arguments, unpack_choice
from fi_compat.fused_moe.defect_check import Outline
from fi_compat.routers import selection
from fi_compat.spec import LayerSpec
from fi_compat.tensors import ExpertTensors, Projection, is_plain
from fi_compat.versions import library
from fi_compat.versions.library import MoeFunction
from fi_compat.versions.trtllm import guards, kernels, pre_routing, routing_methods, workarounds
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.remedies import Action, Remedy

_MOST_TOKENS_WITH_PDL = 8192  # pdl-stall
_MOST_TOKENS_LOSING_DUPLICATES = 16  # duplicate-ids-dropped
_WEIGHTS = "gemm1_weights", "gemm2_weights"
_USUAL = {name for each in kernels.KERNELS.values() for name in each.supplied} - kernels.BY_EXPERT
_SPENT_BY_OUR_ROUTER = {"routing_logits", "norm_topk_prob", "routing_replay_out"}
# The pre-routed functions accept routing arguments and ignore them, so a new one would be lost.
_MAY_STEER_ROUTING = re.compile(r"rout|top_?k|logit|group|score|expert")


class _Way(NamedTuple):
    function: MoeFunction
    setup: CallSetup
    router: ExternalRouter | None = None
    carried: frozenset[str] = frozenset()
    """With our router: the arguments that the pre-routed function gets as they are."""


class PassingOn:
    """For one function of the installed build."""

    def __init__(self, name: str, function: MoeFunction) -> None:
        self._name, self._function = name, function
        parameters = inspect.signature(function).parameters.values()
        self._defaults = {each.name: each.default for each in parameters}
        self._ways: dict[tuple[Outline, str], _Way] = {}

    def __call__(self, given: Mapping[str, Any], refusal: FiCompatError) -> object:
        """`refusal` says why fi_compat cannot run the call."""
        arguments = dict(given)
        options = frozenset(name for name in given.keys() - _USUAL if self._asks(name, given[name]))
        try:
            outline = defect_check.outline_of(self._name, arguments, options)
            asked = outline, variables.routing(outline.method is None)
            if (way := self._ways.get(asked)) is None:
                way = self._ways[asked] = self._way(*asked, refusal)
        except InputError as error:
            if isinstance(error, WrongIfDirect):
                raise
            raise refusal from error  # There is no telling which defects it would meet.
        _check(arguments, way.setup, refusal)
        message = (
            f"{self._name} is passed on to FlashInfer {features.probe().version} unchecked"
            f"{', with our router,' * bool(way.router)} since fi_compat cannot run the call: "
            f"{refusal}"
        )
        warn_once(message, kind=re.sub(r"\d+", "", message))  # Token counts vary.
        return _launch(way, outline, arguments)

    def _asks(self, name: str, value: object) -> bool:
        default = self._defaults.get(name)
        if default is inspect.Parameter.empty:
            default = None
        return not (value is default or (isinstance(value, int | float | str) and value == default))

    def _way(self, outline: Outline, routing: str, refusal: FiCompatError) -> _Way:
        call = defect_check.as_given(outline)
        met = defect_check.defects_met(call, outline.in_bf16)
        if routing == "native":
            for each in filter(_is_kept_by_name, met):
                warn_once(f"FI_COMPAT_ROUTING=native keeps {each.id}: {each.symptom}.")
            met = [each for each in met if not _is_kept_by_name(each)]
        if not met:
            setup = workarounds.with_remedies(call)
            return _Way(guards.guarded(call.features, setup, self._function), setup)
        routed = None if routing == "native" else _with_our_router(call)
        if routed is None or (met := defect_check.defects_met(routed, outline.in_bf16)):
            raise _refusal(self._name, met, refusal)
        selection.check_fit(call.spec.routing, call.spec.num_experts)
        setup = workarounds.with_remedies(routed)
        function = library.function(setup.function)
        return _Way(
            guards.guarded(call.features, setup, function),
            setup,
            ExternalRouter(call.spec, outline.device),
            frozenset(inspect.signature(function).parameters) - _SPENT_BY_OUR_ROUTER,
        )


def _is_kept_by_name(defect: Defect) -> bool:
    return defect.action is Action.OUTSIDE_UNLESS_NAMED


def _with_our_router(call: Call) -> Call | None:
    """The same call to the pre-routed function, if that takes all of it at once."""
    build, spec, given, _ = call
    if not call.native() or spec.routing.score == "custom" or spec.routing.weight_on_input:
        return None
    setup = pre_routing.cheapest(build, spec, given.kernel, external_router=True)
    if setup is None or setup.kind != "packed":
        return None
    if (setup.calls, setup.rows, setup.offset) != (1, 1, spec.expert_offset):
        return None
    carried = spec.options - _SPENT_BY_OUR_ROUTER
    taken = inspect.signature(library.function(setup.function)).parameters
    if not carried <= taken.keys() or any(map(_MAY_STEER_ROUTING.search, carried)):
        return None
    return call._replace(spec=dataclasses.replace(spec, options=carried), setup=setup)


def _refusal(name: str, met: Sequence[Defect], refusal: FiCompatError) -> KnownDefectError:
    lines = [
        f"fi_compat cannot run this call to {name}: {refusal}",
        f"Nor is it passed on, since in FlashInfer {features.probe().version} it meets:",
        *(
            f"  {each.id}: {each.symptom}"
            + (f" (mended in FlashInfer {each.first_good})" if each.first_good else "")
            for each in met
        ),
    ]
    if all(map(_is_kept_by_name, met)):
        lines.append("FI_COMPAT_ROUTING=native passes it on all the same.")
    return KnownDefectError("\n".join(lines))


def _check(arguments: Arguments, setup: CallSetup, refusal: FiCompatError) -> None:
    """We do not know which arguments go by token, so the batch cannot be split or lengthened."""
    tokens = len(arguments["hidden_states"])
    if tokens and not setup.min_tokens <= tokens <= setup.max_tokens:
        raise KnownDefectError(
            f"fi_compat cannot run this call: {refusal}\nNor is it passed on, since FlashInfer can "
            f"fault on {tokens} tokens of this layer. Pass {setup.min_tokens} to "
            f"{setup.max_tokens}."
        )
    for name in _WEIGHTS:
        if isinstance(weights := arguments.get(name), Tensor) and not weights.is_contiguous():
            raise MisreadInputError(
                f"{name} must be contiguous, since FlashInfer ignores strides. "
                "Call .contiguous() on it once, at load."
            )


def _launch(way: _Way, outline: Outline, arguments: Arguments) -> object:
    setup, x, output = way.setup, arguments["hidden_states"], arguments.get("output")
    for name in setup.kernel.supplied.intersection(arguments).difference(_WEIGHTS):
        if isinstance(each := arguments[name], Tensor) and not is_plain(each):
            arguments[name] = each.clone(memory_format=torch.contiguous_format)
    if way.router is not None:
        arguments = _routed_here(way, outline.spec, arguments)
    elif outline.method in routing_methods.SCALED and arguments.get("routing_bias") is None:
        arguments["routing_bias"] = x.new_zeros(setup.columns, dtype=torch.bfloat16)  # null-bias
    elif arguments.get("topk_ids") is not None and len(x) <= _MOST_TOKENS_LOSING_DUPLICATES:
        arguments["topk_ids"] = _without_duplicates(arguments["topk_ids"])
    is_long = len(x) > _MOST_TOKENS_WITH_PDL
    if Remedy.NO_PDL in setup.remedies or (is_long and arguments.get("enable_pdl") is None):
        arguments["enable_pdl"] = False
    if Remedy.TRIM_CACHE in setup.remedies:
        library.trim_tuner_cache()
    with library.untuned() if Remedy.NO_TUNING in setup.remedies else contextlib.nullcontext():
        result = way.function(**arguments)
    if Remedy.COPY_OUTPUT in setup.remedies and output is not None and isinstance(result, Tensor):
        return output.copy_(result)
    return result


def _routed_here(way: _Way, spec: LayerSpec, arguments: Arguments) -> Arguments:
    assert way.router is not None
    setup, x, logits, bias = (
        way.setup,
        arguments["hidden_states"],
        arguments["routing_logits"],
        None,
    )
    shape, meaning = (len(x), spec.num_experts), "[tokens, num_experts]"
    checks.tensor("routing_logits", logits, checks.FLOATS, shape, meaning, x.device)
    if spec.routing.bias:
        bias = arguments["routing_bias"]
        checks.tensor("routing_bias", bias, checks.FLOATS, shape[1:], "[num_experts]", x.device)
        bias = bias.float()
    unread = Projection(logits)  # Our router reads no weights.
    weights, ids = way.router(ExpertTensors(unread, unread, bias), logits)
    if (replay := arguments.get("routing_replay_out")) is not None:
        emulation.write_replay(replay, ids)
    return {name: each for name, each in arguments.items() if name in way.carried} | {
        "topk_ids": _packed(ids, weights),
        "num_experts": setup.columns,
        "routing_method_type": features.probe().enums["RoutingMethodType"][setup.method],
        **dict.fromkeys(("routing_bias", "n_group", "topk_group", "routed_scaling_factor")),
    }


def _without_duplicates(topk_ids: object) -> object:
    ids, merged = duplicates.merged(*unpack_choice(topk_ids))
    return _packed(ids, merged) if isinstance(topk_ids, Tensor) else (ids, merged)


def _packed(ids: Tensor, weights: Tensor) -> Tensor:
    return ids.int() << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF
