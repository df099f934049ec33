"""As `layer_values`, for vLLM 0.11, whose quantisers call FlashInfer themselves.

They name a method that may not be the layer's, round its bias to bf16, leave its factor out of the
NVFP4 call, and put Llama 4's weight on the input only for per-tensor weights.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fi_compat.errors import UnsupportedError
from fi_compat.integrations.common import hooks

_QUANTISERS = {"fp8": "Fp8MoEMethod", "modelopt": "ModelOptNvFp4FusedMoE"}


def install() -> None:
    for module, kind in _QUANTISERS.items():
        name = f"vllm.model_executor.layers.quantization.{module}"
        hooks.after_import(name, functools.partial(_mend_quantiser, kind))


def _mend_quantiser(name: str, module: ModuleType) -> None:
    kind = getattr(module, name, None)
    if kind is not None and "scoring_func" in inspect.signature(kind.apply).parameters:
        kind.apply = _mended(kind.apply)


def _mended(apply: Callable[..., object]) -> Callable[..., object]:
    from fi_compat.fused_moe import overrides

    @functools.wraps(apply)
    def mended(quantiser: object, *args: object, **given: Any) -> object:
        backend = getattr(quantiser, "flashinfer_moe_backend", None)
        is_trtllm = backend is not None and backend.name == "TENSORRT_LLM"
        if not (is_trtllm and getattr(quantiser, "block_quant", True)):
            return apply(quantiser, *args, **given)
        routing = _routing(given)
        if given["apply_router_weight_on_input"]:
            x, best = given["x"], given["router_logits"].amax(-1, keepdim=True)
            given["x"] = (x * best.float().sigmoid()).to(x.dtype)
        with overrides.stated(routing):
            return apply(quantiser, *args, **given)

    return mended


def _routing(given: dict[str, Any]) -> dict[str, object]:
    """FlashInfer's arguments for what vLLM's own router would compute."""
    from fi_compat.fused_moe import RoutingMethodType

    custom, bias = given["custom_routing_function"], given["e_score_correction_bias"]
    is_grouped, renormalize = given["use_grouped_topk"], given["renormalize"]
    factor = given["routed_scaling_factor"] if is_grouped else 1.0
    groups = given["num_expert_group"] if is_grouped else 1
    is_plain = custom is None and bias is None and factor == 1 and groups <= 1
    if given["apply_router_weight_on_input"]:
        llama4 = importlib.import_module("vllm.model_executor.models.llama4").Llama4MoE
        if custom == llama4.custom_routing_function and given["top_k"] == 1:
            # The softmax of one logit is 1, so the output keeps the weight that its input has.
            return {"routing_method_type": RoutingMethodType.Renormalize}
    elif is_grouped and given["scoring_func"] == "sigmoid":
        if renormalize and (bias is not None or groups <= 1):
            return {
                "routing_method_type": RoutingMethodType.DeepSeekV3,
                "routing_bias": bias,
                "routed_scaling_factor": factor,
            }
    elif is_plain and given["scoring_func"] == "softmax":
        method = RoutingMethodType.Renormalize if renormalize else RoutingMethodType.Default
        return {"routing_method_type": method}
    names = "scoring_func", "renormalize", "num_expert_group", "routed_scaling_factor"
    values = [f"{name}={given[name]}" for name in names]
    values += ["a bias"] * (bias is not None) + ["a function of its own"] * (custom is not None)
    raise UnsupportedError(
        f"No routing method of FlashInfer computes this layer's router ({', '.join(values)}), and "
        "this vLLM would pass another. Unset VLLM_USE_FLASHINFER_MOE_FP8 and "
        "VLLM_USE_FLASHINFER_MOE_FP4, or upgrade vLLM."
    )
