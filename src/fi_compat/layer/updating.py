"""Gives a bound layer new values at its old addresses, so that captured graphs follow.

All that can fail comes before the first write.
"""

import dataclasses
from collections.abc import Iterator

import torch

from fi_compat import routers
from fi_compat.errors import InputError, KnownDefectError, UnsupportedError
from fi_compat.layer import self_check, validation
from fi_compat.layer.binding import Binding
from fi_compat.layer.validation import ExpertMap
from fi_compat.numerics.precision import without_autocast
from fi_compat.routers import Router
from fi_compat.spec import LayerSpec
from fi_compat.tensors import ExpertTensors, is_capturing, on_device
from fi_compat.weights import Weights, on

_PREPARE_AGAIN = "An update changes only values; prepare a new layer for this."


def update(
    bound: Binding,
    current: Router,
    weights: Weights | None,
    router: Router | None,
    expert_map: ExpertMap | None,
) -> None:
    overwrite(bound.tensors, checked(bound, current, weights, router, expert_map))


def checked(
    bound: Binding,
    current: Router,
    weights: Weights | None,
    router: Router | None,
    expert_map: ExpertMap | None,
) -> ExpertTensors:
    """Return what an update writes. `weights` may lie in the layer's own memory."""
    spec, device, new = bound.executor.spec, bound.executor.device, bound.tensors
    _refuse_capture(device)
    if router is not None:
        _check_router(spec, current, router)
        new = new._replace(router_bias=validation.bias_of(router, spec, device))
    if expert_map is not None:
        if not spec.mapped:
            raise InputError(
                "expert_map is given, but this layer was prepared without one. Pass expert_map= "
                "when preparing a layer whose experts will move."
            )
        new = new._replace(expert_map=validation.map_of(expert_map, spec, device))
    if weights is not None:
        stored = stored_for(bound, weights)
        stored = new._replace(first=stored.first, second=stored.second)
        new = _load(bound, stored)
        check(bound, new, stored)
    return new


def stored_for(bound: Binding, weights: Weights) -> ExpertTensors:
    """Check that these weights fit the layer, and bring them to its device."""
    executor = bound.executor
    new = validation.spec_of(weights, Router(1), executor.spec.mapped)
    if new.split_limit and not executor.backend.takes_split_limit:
        raise InputError(
            f"{new.format.matrix_scale} has one value for gate and one for up, but this layer runs "
            "on FlashInfer, whose limit needs one for both. Quantise them together, or prepare a "
            "new layer from these weights, which then runs on Triton."
        )
    _check_weights(executor.spec, new)
    return validation.experts_of(
        weights if weights.gate_up.is_meta else on(executor.device, weights)
    )


def update_experts(bound: Binding, experts: slice, stored: ExpertTensors) -> None:
    """Replace some of the local experts by `stored`, which holds only those."""
    _refuse_capture(bound.executor.device)
    old = bound.tensors.of_experts(experts)
    overwrite(old, _load(bound, old._replace(first=stored.first, second=stored.second)))


def is_check_due(bound: Binding, stored: ExpertTensors) -> bool:
    """It has not yet concluded, or these values may meet a defect that the earlier ones did not."""
    if bound.awaits_check:
        return True
    return bound.wants_check and bool(self_check.suspects_in(bound.executor, stored))


def check(bound: Binding, loaded: ExpertTensors, stored: ExpertTensors) -> None:
    """Run the self-check if it is due. Graphs hold the plan, so that must stay."""
    if not is_check_due(bound, stored):
        return
    with on_device(stored.device), torch.no_grad(), without_autocast():
        outcome = self_check.run(bound.executor, loaded, stored)
    if outcome.mismatch:
        choice = bound.executor.choice
        raise KnownDefectError(
            f"With these weights the {choice.backend} backend, with {choice.routing} routing, "
            f"fails the self-check: {outcome.mismatch}. Prepare "
            'a new layer from them with backend="auto", and capture its graphs again.'
        )
    bound.awaits_check = not outcome.conclusive


@without_autocast()
def _load(bound: Binding, stored: ExpertTensors) -> ExpertTensors:
    executor = bound.executor
    return executor.backend.load(executor.choice.assessment, executor.spec, stored)


def overwrite(old: ExpertTensors, new: ExpertTensors) -> None:
    with torch.inference_mode():  # Only in this mode can tensors of either kind be written.
        for target, values in zip(old.flat(), new.flat(), strict=True):
            if target is not None and values is not None:
                target.copy_(values)


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise UnsupportedError(
            "A layer cannot be updated while a CUDA graph is captured, since new values are "
            "checked on the host. Update it between replays."
        )


def _check_router(spec: LayerSpec, current: Router, router: Router) -> None:
    routing = routers.describe(router)[0]
    for name, old, new in _differences(spec.routing, routing):
        raise InputError(
            f"router has {name}={new!r}, but the layer's has {old!r}. {_PREPARE_AGAIN}"
        )
    is_bare = type(router) is type(current) is Router
    if routing.score == "custom" and router is not current and not is_bare:
        raise InputError(
            f"router is another {type(router).__name__} than the layer's, and a captured graph "
            "would go on with the old one. Change that one's tensors in place, or prepare again."
        )


def _check_weights(spec: LayerSpec, new: LayerSpec) -> None:
    new = dataclasses.replace(
        new, routing=spec.routing, hints=spec.hints, split_limit=spec.split_limit
    )
    for name, was, now in _differences(spec, new):
        way_out = _PREPARE_AGAIN
        if name == "expert_offset":
            way_out = "To move experts, prepare the layer with expert_map= and update that."
        elif name == "activation":
            was, now = spec.activation.__name__, new.activation.__name__
        elif name == "terms":
            was, now = sorted(spec.terms), sorted(new.terms)
        elif name == "num_experts":
            way_out = "Give the weights the whole layer's num_experts=."
        raise InputError(f"weights have {name}={now!r}, but the layer has {was!r}. {way_out}")


def _differences(old: object, new: object) -> Iterator[tuple[str, object, object]]:
    """By field. Sizes come before num_experts, which follows them unless it is given."""
    for name in sorted(vars(old), key=lambda name: name == "num_experts"):
        if vars(old)[name] != vars(new)[name]:
            yield name, vars(old)[name], vars(new)[name]
