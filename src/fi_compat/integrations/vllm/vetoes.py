"""Has each of vLLM's FlashInfer kernels say that it cannot run, where its calls do not bind.

vLLM asks every candidate whether it supports a layer, and takes the first that does.
"""

import enum
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from fi_compat import features
from fi_compat.engines import vllm as table
from fi_compat.engines.decision import Decision
from fi_compat.integrations.common import hooks
from fi_compat.integrations.common.steering import Steering
from fi_compat.integrations.vllm import settings
from fi_compat.integrations.vllm.protocols import Config
from fi_compat.versions.cutlass.call import FUNCTION as CUTLASS_FUNCTION

_SWIGLUS = "SILU", "SWIGLUOAI", "SWIGLUOAI_UNINTERLEAVE"
_Veto = Callable[[Steering, Decision, ModuleType], None]


def install(steering: Steering) -> None:
    for decision, veto in _VETOES.items():
        for place in decision.places:
            if not place.file.startswith("utils/"):
                hooks.after_import(_module(place.file), functools.partial(veto, steering, decision))
    for name, change in (
        (_module(table.FUSION_FILE), _withdraw_fused_all_reduce),
        ("vllm.model_executor.layers.attention.mla_attention", _concatenate_keys_in_pytorch),
    ):
        hooks.after_import(name, functools.partial(change, steering))


def _module(file: str) -> str:
    return "vllm." + file.removesuffix(".py").replace("/", ".")


def _classes(module: ModuleType, method: str) -> Iterator[type]:
    """Those that the module defines. A subclass gets the veto through its base."""
    own = [each for each in vars(module).values() if isinstance(each, type)]
    own = [each for each in own if each.__module__ == module.__name__ and hasattr(each, method)]
    for kind in own:
        if method in vars(kind) or not any(base in own for base in kind.__mro__[1:]):
            yield kind


def _override(kind: type, method: str, amend: Callable[..., Any]) -> None:
    """Pass the answer of a class method or a static method through `amend`, and its arguments."""
    descriptor = inspect.getattr_static(kind, method)

    @functools.wraps(descriptor.__func__)
    def amended(*args: object, **kwargs: object) -> object:
        return amend(descriptor.__func__(*args, **kwargs), *args, *kwargs.values())

    setattr(kind, method, type(descriptor)(amended))


def _object_to_attention(steering: Steering, decision: Decision, module: ModuleType) -> None:
    """vLLM asks these even when it prefers another, so the objection alone is no fallback."""

    def amend(objections: list[str], *given: object) -> list[str]:
        misfit = None if objections else steering.misfit(decision)
        return [misfit.reason] if misfit and _matters(steering, decision) else objections

    for kind in _classes(module, "validate_configuration"):
        _override(kind, "validate_configuration", amend)


def _matters(steering: Steering, decision: Decision) -> bool:
    config: Config = importlib.import_module("vllm.config").get_current_vllm_config()
    if config.model_config is None:
        return True
    deployment = settings.deployment_of(config, config.model_config, steering)
    return decision.only_if(deployment, steering.judge.engine.source)


def _object_to_kernel(
    method: str,
    steering: Steering,
    decision: Decision,
    module: ModuleType,
    concerns: Callable[[tuple[object, ...]], bool] = lambda given: True,
) -> None:
    def amend(answer: tuple[bool, str | None], *given: object) -> tuple[bool, str | None]:
        if not (answer[0] and concerns(given) and (misfit := steering.misfit(decision))):
            return answer
        steering.announce(misfit)
        way_out = f", and FlashInfer {misfit.works_on} fits" if misfit.works_on else ""
        return False, misfit.reason + way_out

    for kind in _classes(module, method):
        _override(kind, method, amend)


def _object_to_mxfp4_on_hopper(steering: Steering, decision: Decision, module: ModuleType) -> None:
    def concerns(given: tuple[object, ...]) -> bool:
        is_mxfp4 = hasattr(module, "kMxfp4Static") and module.kMxfp4Static in given
        return is_mxfp4 and module.current_platform.is_device_capability(90)

    _object_to_kernel("is_supported_config", steering, decision, module, concerns)


def _object_to_other_activations(
    steering: Steering, decision: Decision, module: ModuleType
) -> None:
    """The CUTLASS MoE of 0.4.1 has only SwiGLU, and no keyword can be adapted to give it more."""
    if "activation_type" in features.probe().parameters.get(CUTLASS_FUNCTION, ()):
        return

    def amend(answer: tuple[bool, str | None], *given: object) -> tuple[bool, str | None]:
        activations = (getattr(each, "activation", None) for each in given)
        others = [
            a.name for a in activations if isinstance(a, enum.Enum) and a.name not in _SWIGLUS
        ]
        if not (answer[0] and others):
            return answer
        reason = f"FlashInfer {features.probe().version} has no {others[0]} activation"
        if decision.part not in steering.fallbacks:
            steering.fallbacks[decision.part] = fallback = "vLLM's next MoE kernel"
            hooks.warn(f"{decision.part}: {fallback}, because {reason}.")
        return False, reason

    for kind in _classes(module, "is_supported_config"):
        _override(kind, "is_supported_config", amend)


def _withdraw_fused_all_reduce(steering: Steering, fusion: ModuleType) -> None:
    """Some models call this operation themselves, whatever the fusion pass is set to."""
    if fusion.flashinfer_comm is not None and steering.misfit(table.ALL_REDUCE_FUSION):
        vars(fusion).pop("flashinfer_trtllm_fused_allreduce_norm", None)


def _concatenate_keys_in_pytorch(steering: Steering, mla: ModuleType) -> None:
    switch = "_use_flashinfer_concat_mla_k"

    def choose(layer: object, wanted: bool) -> None:
        if misfit := steering.misfit(table.MLA_KEYS) if wanted else None:
            steering.announce(misfit)
        vars(layer)[switch] = wanted and not misfit

    for kind in _classes(mla, "_concat_k_nope_k_pe"):
        setattr(kind, switch, property(lambda layer: vars(layer)[switch], choose))


_ATTENTION = (
    *(table.ATTENTION, table.WRAPPED_ATTENTION),
    *(table.MLA, table.SPARSE_MLA, table.MLA_PREFILL),
)
_VETOES: dict[Decision, _Veto] = {
    **dict.fromkeys(_ATTENTION, _object_to_attention),
    table.CUTLASS_MOE: _object_to_other_activations,
    table.CUTLASS_MXFP4_MOE: _object_to_mxfp4_on_hopper,
    table.BF16_MOE: functools.partial(_object_to_kernel, "is_supported_config"),
    **dict.fromkeys(
        (table.FP8_LINEAR, table.MXFP8_LINEAR), functools.partial(_object_to_kernel, "is_supported")
    ),
}
