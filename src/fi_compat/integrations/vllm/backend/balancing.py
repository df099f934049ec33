"""Follows vLLM's EPLB, which copies experts between ranks as our kernels have them."""

import functools
import importlib
import io
from collections.abc import Callable
from typing import TypeVar

import torch
import wrapt

from fi_compat import features
from fi_compat.errors import UnsupportedError
from fi_compat.integrations.vllm.backend.method import Method
from fi_compat.integrations.vllm.backend.protocols import Balancer, ModelState
from fi_compat.integrations.vllm.backend.shared_weights import SharedWeights

_Value = TypeVar("_Value")
_Args = tuple[object, ...]
_Keywords = dict[str, object]


@functools.cache
def install() -> None:
    wrappers: dict[str, Callable[..., object]] = {
        "EplbState.add_model": _add_model,
        "EplbState.rearrange": _rearrange,
        "EplbModelState._commit_eplb_maps": _commit_all_layers,
        "EplbModelState._commit_eplb_maps_for_layer": _commit_one_layer,
    }
    for name, wrapper in wrappers.items():
        wrapt.wrap_function_wrapper("vllm.distributed.eplb.eplb_state", name, wrapper)


def _add_model(
    add: Callable[..., object], balancer: Balancer, args: _Args, keywords: _Keywords
) -> object:
    result = add(*args, **keywords)
    for state in balancer.model_states.values():
        _require_one_layout(state)
        for weights in filter(None, _layers(state)):
            weights.placement.state = state
    return result


def _rearrange(
    rearrange: Callable[..., object], balancer: Balancer, args: _Args, keywords: _Keywords
) -> object:
    for state in balancer.model_states.values():
        for weights in filter(None, _layers(state)):
            weights.take_back()
    return rearrange(*args, **keywords)


def _commit_all_layers(
    commit: Callable[..., None], state: ModelState, args: _Args, keywords: _Keywords
) -> None:
    commit(*args, **keywords)
    for weights in filter(None, _layers(state)):
        _follow_a_move(weights)


def _commit_one_layer(
    commit: Callable[..., None], state: ModelState, args: _Args, keywords: _Keywords
) -> None:
    commit(*args, **keywords)
    number = keywords.get("layer", args[-1] if args else None)
    assert isinstance(number, int)
    if weights := _layers(state)[number]:
        _follow_a_move(weights)


def _follow_a_move(weights: SharedWeights) -> None:
    """Where a workaround has altered an expert, the original waits on the host, and moves too."""
    placement, holder = weights.placement, weights.holder
    own = {placement.held[place]: each for place, each in holder.originals.items()}
    placement.follow_a_move()
    originals = {origin: each for of_rank in _of_all_ranks(own) for origin, each in of_rank.items()}
    holder.originals = {
        place: originals[origin]
        for place, origin in enumerate(placement.held)
        if origin in originals
    }
    weights.follow_a_move()


def _require_one_layout(state: ModelState) -> None:
    """EPLB copies bytes between ranks, through one buffer for all layers."""
    layers = _layers(state)
    if not any(layers):
        return
    layouts = sorted({each for own in _of_all_ranks([*map(_layout, layers)]) for each in own})
    if len(layouts) > 1:
        kinds = " and ".join(dict.fromkeys(kind for kind, _ in layouts))
        raise UnsupportedError(
            f"EPLB needs all MoE layers, on all ranks, in one layout, but there are {len(layouts)}:"
            f" on {kinds}. If the log shows layers that were passed to Triton, set "
            "FI_COMPAT_BACKEND=triton. Otherwise start vLLM without EPLB."
        )


def _layout(weights: SharedWeights | None) -> tuple[str, str]:
    if weights is None:
        return "vLLM's own kernels", ""
    shapes = [(each.shape, each.dtype) for each in weights.by_expert()]
    return f"{weights.prepared.plan.backend} (FlashInfer {features.probe().version})", str(shapes)


def _layers(state: ModelState) -> list[SharedWeights | None]:
    """None for a layer that is not ours."""
    layers = (getattr(each, "routed_experts", each) for each in state.model.moe_layers)
    methods = (getattr(each, "quant_method", None) for each in layers)
    return [each.weights if isinstance(each, Method) else None for each in methods]


def _of_all_ranks(own: _Value) -> list[_Value]:
    group = importlib.import_module("vllm.distributed").get_ep_group()
    torch.save(own, saved := io.BytesIO())  # FP8 tensors do not survive plain pickling.
    gathered = [b""] * group.world_size
    torch.distributed.all_gather_object(gathered, saved.getvalue(), group.cpu_group)
    return [torch.load(io.BytesIO(each), weights_only=True) for each in gathered]
