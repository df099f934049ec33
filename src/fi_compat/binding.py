"""Turns a layer's description into a plan and a runner that has passed the self-check."""

import contextlib
import logging
import os
from typing import NamedTuple

import torch

from fi_compat import features, gpus, plan, self_check
from fi_compat.backends.pack import Pack, Runner
from fi_compat.backends.reference import ReferenceRunner
from fi_compat.backends.trtllm import packing
from fi_compat.backends.trtllm.runner import TrtllmRunner
from fi_compat.errors import KnownDefectError, log_once, warn_once
from fi_compat.gpus import Gpu
from fi_compat.plan import Candidate, Plan
from fi_compat.spec import LayerSpec
from fi_compat.versions import library

# Options that leave the layer's arithmetic alone, so that the reference still describes it.
CHECKABLE = {"do_finalize", "routing_replay_out"}
_log = logging.getLogger(__name__)
_checked: dict[object, str | None] = {}


class Binding(NamedTuple):
    plan: Plan
    runner: Runner
    pack: Pack


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def bind(spec: LayerSpec, source: Pack, backend: str, routing: str, check: bool | None) -> Binding:
    """Take the best candidate that works here. `check=None` leaves it to the environment."""
    device = source.w1.device
    build, gpu = features.probe(), gpus.of_device(device)
    if check is None:
        check = os.environ.get("FI_COMPAT_SELF_CHECK", "1").lower() not in ("0", "false", "off")
    failed: dict[Candidate, str] = {}
    while True:
        chosen = plan.choose(build, gpu, spec, backend, routing, failed)
        if chosen.backend is None or chosen.routing is None:
            raise plan.refusal(chosen, build, gpu, spec, tried_one=bool(failed))
        with on_device(device), torch.no_grad():
            attempt = _attempt(chosen, spec, source, gpu, check)
        if isinstance(attempt, Binding):
            log_once(_log, plan.summary(chosen, build, spec))
            _warn(chosen, gpu, bool(failed), backend)
            return attempt
        failed[chosen.backend, chosen.routing] = attempt
        if backend != "auto":
            way_out = 'routing="external" or ' if chosen.routing == "native" else ""
            raise KnownDefectError(
                f"The {backend} backend, with {chosen.routing} routing, cannot be used here: "
                f'{attempt}. Try {way_out}backend="auto".'
            )


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _attempt(
    chosen: Plan, spec: LayerSpec, source: Pack, gpu: Gpu | None, check: bool
) -> Binding | str:
    """Return the binding, or the reason why this plan does not work after all."""
    device = source.w1.device
    if chosen.backend == "reference":
        return Binding(chosen, ReferenceRunner(spec), source)
    key = spec, chosen.backend, chosen._recipe, device
    if check and (mismatch := _checked.get(key)):
        return mismatch
    try:
        binding = _build(chosen, spec, source, gpu)
        if check and key not in _checked and spec.options <= CHECKABLE and not is_capturing(device):
            outcome = _check(binding, spec, source)
            if outcome.conclusive:
                _checked[key] = outcome.mismatch and f"the self-check failed: {outcome.mismatch}"
    except (torch.cuda.OutOfMemoryError, RecursionError):  # Neither is the backend's fault.
        raise
    except Exception as error:  # noqa: BLE001 (compilers and launchers raise all kinds)
        if device.type == "cuda" and not is_capturing(device):
            torch.cuda.synchronize()  # Raises if the GPU faulted; no other backend can help then.
        detail = " ".join(str(error).split())
        return f"trying it raised {type(error).__name__}: {detail[:600]}"
    return (_checked.get(key) if check else None) or binding


def _build(chosen: Plan, spec: LayerSpec, source: Pack, gpu: Gpu | None) -> Binding:
    device, recipe = source.w1.device, chosen._recipe
    assert gpu is not None
    if recipe is None:
        from fi_compat.backends.triton.runner import TritonRunner

        return Binding(chosen, TritonRunner(spec, gpu), source)
    runner = TrtllmRunner(features.probe(), spec, recipe, device, fused=gpu.triton)
    pack = source if spec.given_layout else packing.repack(source, spec, recipe.from_logits)
    return Binding(chosen, runner, pack)


def _check(binding: Binding, spec: LayerSpec, source: Pack) -> self_check.Outcome:
    recipe = binding.plan._recipe
    reference = self_check.reference_for(spec, recipe.from_logits if recipe else None)
    pre_routed = spec.given_layout is None or spec.routing.score == "custom"
    with library.untuned() if recipe else contextlib.nullcontext():
        return self_check.run(
            spec, binding.runner, binding.pack, reference, source, pre_routed, triton=recipe is None
        )


def _warn(chosen: Plan, gpu: Gpu | None, after_failure: bool, backend: str) -> None:
    for message in chosen._warnings:
        warn_once(message)
    on_blackwell = gpu is not None and gpu.capability[0] == 10
    if after_failure or (backend == "auto" and on_blackwell and chosen.backend != "trtllm"):
        reasons = "".join(f"\n  {line}" for line in plan.objection_lines(chosen.rejected))
        warn_once(f"Using {chosen.backend} with {chosen.routing} routing, because:{reasons}")
