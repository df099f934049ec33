"""Turns a layer's description and tensors into an executor that has passed the self-check."""

import collections
import dataclasses
import logging

import torch

from fi_compat import failures, features, ledger, plan
from fi_compat.backends.base import Review
from fi_compat.backends.registry import BACKENDS
from fi_compat.errors import InputError, KnownDefectError, log_once, warn_once
from fi_compat.layer import self_check
from fi_compat.layer.executor import Executor
from fi_compat.numerics.precision import without_autocast
from fi_compat.plan import Candidate, Choice
from fi_compat.spec import LayerSpec, gpus
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import ExpertTensors, is_capturing, on_device
from fi_compat.versions.trtllm.kernels import EMULATED

# More than any model has. Beyond it, a drop-in's caller is moving weights between calls.
_MOST_LAYERS = 256
# With less free, the driver may be unable to load a kernel, and not every library then says so.
_LEAST_FREE_BYTES = 16 << 20

_log = logging.getLogger(__name__)
_passes = collections.Counter[object]()


@dataclasses.dataclass
class Binding:
    executor: Executor
    tensors: ExpertTensors
    """As the backend has loaded them. A drop-in call's stay as they were given."""
    awaits_check: bool = False
    """The self-check is wanted, and has not yet had weights that let it conclude."""
    wants_check: bool = False


@ledger.timed()
@without_autocast()
def bind(
    spec: LayerSpec, stored: ExpertTensors, backend: str, routing: str, check: bool | None
) -> Binding:
    """Take the best candidate that works here. `check=None` leaves it to the environment."""
    build, gpu = features.probe(), gpus.of_device(stored.device)
    failed: dict[Candidate, str] = {}
    while True:
        choice = plan.choose(build, gpu, spec, backend, routing, failed)
        if choice.backend is None or choice.routing is None:
            raise plan.refusal(choice, build, gpu, spec, failed)
        if slow_because := review(choice, spec, stored).slow_because:
            slow = {(choice.backend, who): slow_because for who in plan.ROUTINGS}
            if plan.choose(build, gpu, spec, backend, routing, failed | slow).backend:
                advice = f"{slow_because}; {_after_a_change(spec)} to choose again"
                failed = dict.fromkeys(slow, advice) | failed
                continue
            warn_once(f"{slow_because}. Upgrade FlashInfer, or use fi_compat.prepare.")
        with on_device(stored.device), torch.no_grad():
            attempt = _attempt(choice, spec, stored, self_check.is_wanted(check))
        if isinstance(attempt, Binding):
            log_once(_log, plan.summary(choice, build, spec))
            kind = f"{spec.format.title}, {spec.num_experts} experts, top-{spec.routing.top_k}"
            ledger.plans[kind] = f"{choice.backend}, {choice.routing} routing"
            _warn(choice, gpu, bool(failed))
            return attempt
        failed[choice.backend, choice.routing] = attempt
        if backend != "auto":
            way_out = 'routing="external" or ' if choice.routing == "native" else ""
            raise KnownDefectError(
                f"The {backend} backend, with {choice.routing} routing, cannot be used here: "
                f'{attempt}. Try {way_out}backend="auto".'
            )


def review(choice: Choice, spec: LayerSpec, stored: ExpertTensors) -> Review:
    """Have the backend read the weights' values."""
    assert choice.backend is not None
    if is_capturing(stored.device):
        return Review()
    return BACKENDS[choice.backend].review(choice.assessment, spec, stored)


def _attempt(choice: Choice, spec: LayerSpec, stored: ExpertTensors, check: bool) -> Binding | str:
    """Return the binding, or the reason why this plan does not work after all."""
    device = stored.device
    key = spec, choice.backend, choice.routing, device
    for _ in range(2):  # One failed download must not cost the layer its backend.
        if reason := failures.standing(key):
            break
        trial = failures.Trial(key)
        try:
            result = _load_and_check(key, choice, spec, stored, check)
        except Exception as error:  # noqa: BLE001 (compilers and launchers raise all kinds)
            reason = _reason(error, spec, device)
            if is_capturing(device):
                break
            trial.failed(reason)
        else:
            trial.succeeded()
            return result
    assert reason is not None
    return reason


def _reason(error: Exception, spec: LayerSpec, device: torch.device) -> str:
    """Raise what is not the backend's fault, so that the layer does not move to a slower one."""
    if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError | RecursionError):
        raise error
    said = failures.in_words(error)
    if failures.is_full_host(error):
        raise MemoryError(f"The host has no memory left to prepare this layer ({said}).") from error
    is_full = failures.is_full_gpu(error)
    if not is_full and device.type == "cuda" and not is_capturing(device):
        torch.cuda.synchronize()  # Raises if the GPU faulted; then no backend can help.
        is_full = torch.cuda.mem_get_info()[0] < _LEAST_FREE_BYTES
    if is_full:
        raise torch.cuda.OutOfMemoryError(
            f"The GPU has no memory left for this layer's kernels ({said}). They lie outside "
            "PyTorch's cache: free some memory, call torch.cuda.empty_cache(), and try again."
        ) from error
    again = ", and prepare the layer again" * (not spec.drop_in)
    return (
        f"trying it raised {said} (once that is mended, call fi_compat.fused_moe.replan(){again})"
    )


def _load_and_check(
    key: object, choice: Choice, spec: LayerSpec, stored: ExpertTensors, check: bool
) -> Binding | str:
    executor, tensors = Executor(spec, choice, stored.device), stored
    if not spec.drop_in:
        try:
            tensors = executor.backend.load(choice.assessment, spec, stored)
        except InputError as unfit:  # Of these values alone, as a mismatch is.
            return str(unfit).removesuffix(".")
    executor.compile_ahead(tensors)
    # The reference lacks the arithmetic of the other options.
    check &= spec.options <= EMULATED and not executor.backend.is_reference
    check &= not spec.drop_in or _passes[key] < _MOST_LAYERS
    if not check or is_capturing(stored.device):
        return Binding(executor, tensors, awaits_check=check, wants_check=check)
    outcome = self_check.run(executor, tensors, stored)
    if outcome.mismatch:
        return f"the self-check failed: {outcome.mismatch}"
    _passes[key] += outcome.conclusive
    if not outcome.conclusive:
        log_once(
            _log,
            "The self-check is inconclusive on a layer whose weights look like placeholders; "
            f"{_after_a_change(spec)} to repeat it.",
            logging.WARNING if spec.drop_in else logging.INFO,
        )
    return Binding(executor, tensors, awaits_check=not outcome.conclusive, wants_check=True)


def _after_a_change(spec: LayerSpec) -> str:
    if not spec.drop_in:
        return "give it the real ones with update()"
    return "once the weights have changed, call fi_compat.fused_moe.replan()"


def _warn(choice: Choice, gpu: Gpu | None, after_failure: bool) -> None:
    for note in choice.assessment.warnings:
        warn_once(str(note))
    passed_over = {each.backend for each in choice.rejected} - {choice.backend}
    if after_failure or any(BACKENDS[name].is_meant_for(gpu) for name in passed_over):
        reasons = "".join(f"\n  {line}" for line in plan.objection_lines(choice.rejected))
        warn_once(f"Using {choice.backend} with {choice.routing} routing, because:{reasons}")
