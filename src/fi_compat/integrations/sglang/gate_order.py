"""Puts ModelOpt's FP8 experts into the order in which FlashInfer's CUTLASS MoE reads them.

That function wants the up rows first. SGLang swaps them for its other formats, but hands these over
with the gate rows first, which gives wrong output on every build.
"""

import functools
from types import ModuleType

from fi_compat.integrations.common import hooks
from fi_compat.integrations.sglang.protocols import Experts, QuantMethod


def install() -> None:
    hooks.after_import("sglang.srt.layers.quantization.modelopt_quant", _mend_loading)


def _mend_loading(module: ModuleType) -> None:
    if (kind := getattr(module, "ModelOptFp8MoEMethod", None)) is None:
        return
    process = kind.process_weights_after_loading

    @functools.wraps(process)
    def process_and_swap(method: QuantMethod, layer: Experts) -> None:
        if not _is_loaded_gate_first_for_cutlass(method, layer):
            process(method, layer)
            return
        # Requantising keeps these signs, so they show whether a later SGLang swaps by itself.
        signs = layer.w13_weight.data[:, 0].float().signbit()
        process(method, layer)
        weights = layer.w13_weight.data
        if (weights[:, 0].float().signbit() == signs).float().mean() > 0.9:
            for expert in weights:
                gate, up = expert.chunk(2)
                kept = gate.clone()
                gate.copy_(up)
                up.copy_(kept)

    kind.process_weights_after_loading = process_and_swap


def _is_loaded_gate_first_for_cutlass(method: QuantMethod, layer: Experts) -> bool:
    is_cutlass = hasattr(method, "runner") and method.runner.runner_backend.is_flashinfer_cutlass()
    is_up_first = getattr(method, "load_up_proj_weight_first", False)
    return is_cutlass and layer.moe_runner_config.is_gated and not is_up_first
