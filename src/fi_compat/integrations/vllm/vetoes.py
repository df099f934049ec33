"""Has each of vLLM's FlashInfer kernels say that it cannot run, where its calls do not bind.

vLLM asks every candidate whether it supports a layer, and takes the first that does.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from fi_compat.engines import vllm as table
from fi_compat.engines.decision import Decision
from fi_compat.integrations.common import hooks
from fi_compat.integrations.common.steering import Steering
from fi_compat.integrations.vllm import settings
from fi_compat.integrations.vllm.protocols import Config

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


def _override(kind: type, method: str, amend: Callable[[Any], Any]) -> None:
    """Pass the answer of a class method or a static method through `amend`."""
    descriptor = inspect.getattr_static(kind, method)

    @functools.wraps(descriptor.__func__)
    def amended(*args: object, **kwargs: object) -> object:
        return amend(descriptor.__func__(*args, **kwargs))

    setattr(kind, method, type(descriptor)(amended))


def _object_to_attention(steering: Steering, decision: Decision, module: ModuleType) -> None:
    """vLLM asks these even when it prefers another, so the objection alone is no fallback."""

    def amend(objections: list[str]) -> list[str]:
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
    method: str, steering: Steering, decision: Decision, module: ModuleType
) -> None:
    def amend(answer: tuple[bool, str | None]) -> tuple[bool, str | None]:
        if not (answer[0] and (misfit := steering.misfit(decision))):
            return answer
        steering.announce(misfit)
        way_out = f", and FlashInfer {misfit.works_on} fits" if misfit.works_on else ""
        return False, misfit.reason + way_out

    for kind in _classes(module, method):
        _override(kind, method, amend)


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
    **dict.fromkeys(
        (table.CUTLASS_MOE, table.BF16_MOE),
        functools.partial(_object_to_kernel, "is_supported_config"),
    ),
    **dict.fromkeys(
        (table.FP8_LINEAR, table.MXFP8_LINEAR), functools.partial(_object_to_kernel, "is_supported")
    ),
}
