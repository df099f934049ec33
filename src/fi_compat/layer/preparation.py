"""`prepare`, which checks a layer's weights and router, and binds them to a backend."""

import dataclasses

from fi_compat.layer import binding, validation
from fi_compat.layer.call import Layer
from fi_compat.layer.validation import ExpertMap
from fi_compat.routers import Router
from fi_compat.spec.layer import NO_HINTS, Hints
from fi_compat.tensors import ExpertTensors
from fi_compat.weights import Weights, tensors_of


def prepare(
    weights: Weights,
    router: Router,
    backend: str = "auto",
    *,
    routing: str = "auto",
    self_check: bool | None = None,
    expert_map: ExpertMap | None = None,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int | None = None,
    batch_invariant: bool = False,
) -> Layer:
    """Choose how to run a layer on its weights' device, and copy the weights into that form.

    `backend` is "auto", "trtllm", "triton" or "reference", and `routing` is "auto", "native" or
    "external". One that is named is used or refused, never swapped. `self_check=False` skips
    the comparison with the reference, as FI_COMPAT_SELF_CHECK=0 does by default.
    `expert_map[id]` is that expert's place in `weights`, or -1 if it runs on another rank.
    `enable_pdl` lets kernels start before the last one ends. `tune_max_num_tokens` is the longest
    batch that FlashInfer tunes for, and that the self-check runs. With `batch_invariant`, a
    token's bits do not depend on its batch.
    """
    validation.check_options(backend, routing, self_check)
    hints = validation.hints_of(enable_pdl, tune_max_num_tokens, batch_invariant)
    bound = bind_weights(weights, router, backend, routing, self_check, hints, expert_map)
    return Layer(bound, router)


def bind_weights(
    weights: Weights,
    router: Router,
    backend: str,
    routing: str = "auto",
    check: bool | None = None,
    hints: Hints = NO_HINTS,
    expert_map: ExpertMap | None = None,
) -> binding.Binding:
    spec = validation.spec_of(weights, router, mapped=expert_map is not None)
    spec, stored = dataclasses.replace(spec, hints=hints), validation.experts_of(weights)
    stored = stored._replace(router_bias=validation.bias_of(router, spec, stored.device))
    if expert_map is not None:
        stored = stored._replace(expert_map=validation.map_of(expert_map, spec, stored.device))
    bound = binding.bind(spec, stored, backend, routing, check)
    bound.tensors = _apart_from(weights, bound.tensors)
    return bound


def _apart_from(weights: Weights, loaded: ExpertTensors) -> ExpertTensors:
    """Copy what the backend did not, so that no backend follows the caller's tensors."""
    theirs = {each.untyped_storage().data_ptr() for each in tensors_of(weights).values()}
    return ExpertTensors.from_flat(
        [
            each.clone()
            if each is not None and each.untyped_storage().data_ptr() in theirs
            else each
            for each in loaded.flat()
        ]
    )
