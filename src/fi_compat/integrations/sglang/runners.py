"""SGLang's trtllm runners: the functions in which it calls FlashInfer's FP8 and FP4 MoE."""

from collections.abc import Callable
from types import ModuleType

from fi_compat.integrations.common import hooks
from fi_compat.integrations.sglang.protocols import QuantInfo

Runner = Callable[..., object]
_NAMES = tuple(f"fused_experts_none_to_flashinfer_trtllm_{each}" for each in ("fp8", "fp4"))


def wrap(mended: Callable[[Runner], Runner]) -> None:
    """Replace each runner once SGLang imports it. A later wrapper lies outside an earlier one."""

    def replace(module: ModuleType) -> None:
        for name in _NAMES:
            if run := getattr(module, name, None):
                setattr(module, name, mended(run))

    hooks.after_import("sglang.srt.layers.moe.moe_runner.flashinfer_trtllm", replace)


def is_per_tensor(layer: QuantInfo) -> bool:
    return not getattr(layer, "block_quant", True)
