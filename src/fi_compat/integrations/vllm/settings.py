"""Reads a deployment out of vLLM's configuration, and sets the options that avoid FlashInfer."""

import enum
import importlib
import operator
import os
from collections.abc import Callable, Iterator
from typing import cast

from fi_compat.engines import vllm as table
from fi_compat.engines.decision import Decision
from fi_compat.engines.deployment import Deployment, layers_of
from fi_compat.errors import InputError
from fi_compat.integrations.common.steering import Steering
from fi_compat.integrations.vllm.protocols import Config, ModelConfig
from fi_compat.models import describe_model

# By the name that a user knows, where each option lies. A release may lack any of them.
_OPTIONS = {
    "--attention-backend": "attention_config.backend",
    "--moe-backend": "kernel_config.moe_backend",
    "--kv-cache-dtype": "cache_config.cache_dtype",
    "--decode-context-parallel-size": "parallel_config.decode_context_parallel_size",
    "use_trtllm_attention": "attention_config.use_trtllm_attention",
    "mla_prefill_backend": "attention_config.mla_prefill_backend",
    "fuse_allreduce_rms": "compilation_config.pass_config.fuse_allreduce_rms",
}
_GDN = "gdn_prefill_backend"


def deployment_of(config: Config, model: ModelConfig, steering: Steering) -> Deployment:
    platform = importlib.import_module("vllm.platforms").current_platform
    capability = platform.get_device_capability() if platform.is_cuda() else None
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    settings = {**os.environ, **dict(_options_of(config))}
    # Only where it decides something, since the answer can take seconds.
    is_on_blackwell = capability and capability.major == 10
    if (
        is_on_blackwell
        and steering.misfit(table.WRAPPED_ATTENTION)
        and not steering.misfit(table.ATTENTION)
    ):
        settings[table.HAS_TRTLLM_ATTENTION] = str(_has_trtllm_attention())
    return Deployment(
        layers_of(model.hf_text_config.to_dict()),
        _format_of(model),
        (capability.major, capability.minor) if capability else None,
        parallel.tensor_parallel_size,
        parallel.enable_expert_parallel and ranks > 1,
        settings,
        next(iter(model.hf_config.architectures or ()), ""),
    )


def _has_trtllm_attention() -> bool:
    """vLLM asks the server of FlashInfer's cubins once, unless they are installed."""
    ask = getattr(
        importlib.import_module("vllm.utils.flashinfer"), "supports_trtllm_attention", bool
    )
    return bool(ask())


def _format_of(model: ModelConfig) -> str | None:
    try:
        return describe_model(model.hf_config.to_dict()).format or "bf16"
    except InputError:  # A dense model, or experts that are not ours to run.
        return None


def _options_of(config: Config) -> Iterator[tuple[str, str]]:
    for name, path in _OPTIONS.items():
        try:
            value = operator.attrgetter(path)(config)
        except AttributeError:
            continue
        if isinstance(value, enum.Enum | str | int):  # Anything else stands for "not set".
            yield name, value.name if isinstance(value, enum.Enum) else str(value)
    if named := additional(config).get(_GDN):
        yield "--gdn-prefill-backend", str(named).strip().lower()


def additional(config: Config) -> dict[str, object]:
    extra = config.additional_config
    return cast(dict[str, object], extra) if isinstance(extra, dict) else {}


def _switch_off(variable: str) -> Callable[[Config], None]:
    return lambda config: os.environ.update({variable: "0"})


def _take_triton_for_gdn(config: Config) -> None:
    additional(config)[_GDN] = "triton"


def _leave_all_reduce_unfused(config: Config) -> None:
    config.compilation_config.pass_config.fuse_allreduce_rms = False


AVOIDED_BY: dict[Decision, Callable[[Config], None]] = {
    table.SAMPLER: _switch_off("VLLM_USE_FLASHINFER_SAMPLER"),
    table.GDN_PREFILL: _take_triton_for_gdn,
    table.ALL_REDUCE: _switch_off("VLLM_ALLREDUCE_USE_FLASHINFER"),
    table.ALL_REDUCE_FUSION: _leave_all_reduce_unfused,
}
"""The decisions that one of vLLM's own options settles. For the others, see vetoes.py."""
