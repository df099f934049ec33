"""Turns a layer's description and tensors into an executor that has passed the self-check."""

import dataclasses
import logging
import os
from typing import NamedTuple

import torch

from fi_compat import features, plan
from fi_compat.backends import scans
from fi_compat.backends.registry import BACKENDS
from fi_compat.backends.tensors import ExpertTensors
from fi_compat.errors import KnownDefectError, log_once, warn_once
from fi_compat.layer import self_check
from fi_compat.layer.executor import Executor, is_capturing, on_device
from fi_compat.plan import Candidate, Choice
from fi_compat.spec import LayerSpec, gpus
from fi_compat.spec.gpus import Gpu

CHECKABLE = {"do_finalize", "routing_replay_out"}
"""Options that leave the layer's arithmetic alone, so that the reference still describes it."""

_log = logging.getLogger(__name__)
_checked: dict[object, str | None] = {}


class Binding(NamedTuple):
    executor: Executor
    tensors: ExpertTensors
    """As the backend has loaded them. A drop-in call's stay as they were given."""


def bind(
    spec: LayerSpec, stored: ExpertTensors, backend: str, routing: str, check: bool | None
) -> Binding:
    """Take the best candidate that works here. `check=None` leaves it to the environment."""
    device = stored.device
    build, gpu = features.probe(), gpus.of_device(device)
    if check is None:
        check = os.environ.get("FI_COMPAT_SELF_CHECK", "1").lower() not in ("0", "false", "off")
    if is_capturing(device):  # Nothing can be read, so assume the case that needs a remedy.
        spec = dataclasses.replace(spec, large_bias=spec.routing.bias is not None)
    else:
        spec = scans.with_values(spec, stored, build)
    failed: dict[Candidate, str] = {}
    while True:
        choice = plan.choose(build, gpu, spec, backend, routing, failed)
        if choice.backend is None or choice.routing is None:
            raise plan.refusal(choice, build, gpu, spec)
        with on_device(device), torch.no_grad():
            attempt = _attempt(choice, spec, stored, check)
        if isinstance(attempt, Binding):
            log_once(_log, plan.summary(choice, build, spec))
            _warn(choice, gpu, bool(failed))
            return attempt
        failed[choice.backend, choice.routing] = attempt
        if backend != "auto":
            way_out = 'routing="external" or ' if choice.routing == "native" else ""
            raise KnownDefectError(
                f"The {backend} backend, with {choice.routing} routing, cannot be used here: "
                f'{attempt}. Try {way_out}backend="auto".'
            )


def _attempt(choice: Choice, spec: LayerSpec, stored: ExpertTensors, check: bool) -> Binding | str:
    """Return the binding, or the reason why this plan does not work after all."""
    device = stored.device
    key = spec, choice.backend, choice.assessment.instructions, device
    if check and (mismatch := _checked.get(key)):
        return mismatch
    try:
        executor, tensors = Executor(spec, choice, device), stored
        if spec.given_layout is None:
            tensors = executor.backend.load(choice.assessment, spec, stored)
        checkable = spec.options <= CHECKABLE and not executor.backend.is_reference
        if check and checkable and key not in _checked and not is_capturing(device):
            outcome = self_check.of_executor(executor, tensors, stored)
            if outcome.conclusive:
                _checked[key] = outcome.mismatch and f"the self-check failed: {outcome.mismatch}"
    except (torch.cuda.OutOfMemoryError, RecursionError):  # Neither is the backend's fault.
        raise
    except Exception as error:  # noqa: BLE001 (compilers and launchers raise all kinds)
        if device.type == "cuda" and not is_capturing(device):
            torch.cuda.synchronize()  # Raises if the GPU faulted; no other backend can help then.
        detail = " ".join(str(error).split())
        return f"trying it raised {type(error).__name__}: {detail[:600]}"
    return (_checked.get(key) if check else None) or Binding(executor, tensors)


def _warn(choice: Choice, gpu: Gpu | None, after_failure: bool) -> None:
    for note in choice.assessment.warnings:
        warn_once(str(note))
    passed_over = {each.backend for each in choice.rejected} - {choice.backend}
    if after_failure or any(BACKENDS[name].is_meant_for(gpu) for name in passed_over):
        reasons = "".join(f"\n  {line}" for line in plan.objection_lines(choice.rejected))
        warn_once(f"Using {choice.backend} with {choice.routing} routing, because:{reasons}")
