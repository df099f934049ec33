"""Opens vLLM's test for FlashInfer's trtllm MoE on builds that lack functions it never calls."""

import functools
import importlib
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Protocol

from fi_compat import features
from fi_compat.integrations.common import hooks
from fi_compat.spec import round_up
from fi_compat.versions.trtllm import kernels

_GATE = "has_flashinfer_trtllm_fused_moe"
_OURS, _NOT_OURS = re.compile(r"trtllm_fp[48]_\w+_moe\("), re.compile(r"trtllm_(bf16|mxint4)\w+\(")


class _Activation(Protocol):
    name: str


class _MoeConfig(Protocol):
    activation: _Activation
    hidden_dim: int


_Answer = tuple[bool, str | None]


def install() -> None:
    folder = hooks.folder_of("vllm")
    gated = _gated_modules(folder)
    for name in gated:
        hooks.after_import(name, _open_gate)
    if not gated and _GATE in hooks.text_of(folder / "utils/flashinfer.py"):
        hooks.after_import("flashinfer", _warn_if_it_stays_shut)


def _gated_modules(folder: Path) -> list[str]:
    """Find the experts that ask vLLM's test for the trtllm kernels, and call only ours."""
    names = []
    for path in sorted(folder.glob("model_executor/layers/fused_moe/**/*.py")):
        text = path.read_text(encoding="utf-8")
        if _GATE in text and _OURS.search(text) and not _NOT_OURS.search(text):
            names.append(".".join(path.relative_to(folder.parent).with_suffix("").parts))
    return names


def _open_gate(experts: ModuleType) -> None:
    """vLLM's test also wants the bf16 and MXINT4 functions, which these experts never call.

    Where only we open it, it opens only for layers that we can run on such a build. For the others
    vLLM goes on to the kernel that it would have chosen without us.
    """
    was_open = getattr(experts, _GATE)
    setattr(experts, _GATE, importlib.import_module("vllm.utils.flashinfer").has_flashinfer_moe)

    def narrowed(ask: Callable[..., _Answer]) -> Callable[..., _Answer]:
        @functools.wraps(ask)
        def is_supported_config(
            cls: type, moe_config: _MoeConfig, weight_key: object, activation_key: object,
            *args: object, **kwargs: object,
        ) -> _Answer:  # fmt: skip
            answer = ask(cls, moe_config, weight_key, activation_key, *args, **kwargs)
            if answer[0] and not was_open():
                keys = weight_key, activation_key
                schemes = {name for name, key in vars(experts).items() if _is_among(key, keys)}
                if lacking := _lacking(moe_config, schemes):
                    return False, f"FlashInfer {features.probe().version} has no {lacking}"
            return answer

        return is_supported_config

    for kind in list(vars(experts).values()):
        is_local = isinstance(kind, type) and kind.__module__ == experts.__name__
        if is_local and hasattr(kind, "is_supported_config") and not kind.__subclasses__():
            kind.is_supported_config = staticmethod(narrowed(kind.is_supported_config))


def _is_among(value: object, keys: tuple[object, object]) -> bool:
    return any(type(value) is type(key) and value == key for key in keys if key is not None)


def _lacking(config: _MoeConfig, schemes: set[str]) -> str | None:
    """`schemes` are vLLM's names for the layer's quantisation. No build past 0.5.3 gets here."""
    if config.activation.name != "SILU":
        return f"{config.activation.name} activation"
    if any(
        getattr(config, f"swiglu_{each}", None) is not None for each in ("limit", "alpha", "beta")
    ):
        return "clamped SwiGLU"
    if "kMxfp8Static" in schemes:
        return "MXFP8 kernel"
    if "kNvfp4DynamicToken" in schemes:
        return "NVFP4 scales per token"
    padded = round_up(config.hidden_dim, 256)  # As vLLM pads it.
    if "kNvfp4Static" in schemes and padded % kernels.NVFP4.depth(features.probe()):
        return f"NVFP4 kernel for a hidden size of {padded}"
    return None


def _warn_if_it_stays_shut(flashinfer: ModuleType) -> None:
    if not hasattr(flashinfer.fused_moe, "trtllm_mxint4_block_scale_moe"):
        hooks.warn(
            "This vLLM will pass over the trtllm kernels of FlashInfer "
            f"{features.probe().version}: fi_compat cannot find where it asks {_GATE}(). "
            "Upgrade fi_compat, or FlashInfer to 0.6.0."
        )
