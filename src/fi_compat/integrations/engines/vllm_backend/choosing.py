"""Decides, as vLLM builds a layer, whether we can run it."""

import importlib
from collections.abc import Callable, Iterator

from fi_compat import checks
from fi_compat.errors import UnsupportedError
from fi_compat.integrations.engines import hooks
from fi_compat.integrations.engines.vllm_backend import NAME, parameters
from fi_compat.integrations.engines.vllm_backend.method import Method
from fi_compat.integrations.engines.vllm_backend.protocols import Experts
from fi_compat.spec import BLOCK

_LAYERS = "vllm.model_executor.layers"
# These load a checkpoint into the parameters that parameters.py knows. A subclass may not.
_METHODS = (
    *("Fp8MoEMethod", "GptOssMxfp4MoEMethod", "Mxfp4MoEMethod"),
    *("ModelOptFp8MoEMethod", "ModelOptMxFp8FusedMoE", "ModelOptNvFp4FusedMoE"),
    *("CompressedTensorsW8A8Fp8MoEMethod", "CompressedTensorsW8A8Mxfp8MoEMethod"),
    *("CompressedTensorsW4A4Nvfp4MoEMethod", "CompressedTensorsW4A4Mxfp4MoEMethod"),
    "CompressedTensorsW4A8Mxfp4MoEMethod",
)


def method_for(layer: Experts, make: Callable[[], object]) -> object:
    """`make` gives vLLM's own quantisation method. Ours still loads the weights through it."""
    method = _without_a_kernel(make)
    kind = type(method)
    if kind.__name__ == "UnquantizedFusedMoEMethod":  # As an MTP layer often is.
        hooks.warn("Some experts are not quantised, so vLLM chooses its own kernel for those.")
        layer.moe_config.moe_backend = "auto"
        return make()
    if getattr(method, "weight_scale_refine", None):
        # vLLM would cut the scale blocks that ranks share. It can also pad a rank to whole ones.
        fp8 = importlib.import_module(f"{_LAYERS}.fused_moe.oracle.fp8")
        if fp8.pad_tp_shard_to_weight_blocks(layer.moe_config, vars(method)["weight_block_size"]):
            method = _without_a_kernel(make)
    if lacking := list(_objections(layer, method)):
        raise UnsupportedError(
            f"--moe-backend fi_compat cannot run {layer.layer_name}: {'; '.join(lacking)}. "
            "Start vLLM without that option."
        )
    # vLLM's weight loader goes by the name of the method's class.
    ours: object = object.__new__(type(kind.__name__, (Method, kind), {}))
    vars(ours).update(vars(method))
    if placeholder := vars(ours).get("experts_cls"):  # vLLM logs this class as the layer's backend.
        vars(ours)["experts_cls"] = type(NAME, (placeholder,), {})
    return ours


def _without_a_kernel(make: Callable[[], object]) -> object:
    module = importlib.import_module(f"{_LAYERS}.quantization.online.requantization")
    with module.skip_checkpoint_backend_selection():
        return make()


def _objections(layer: Experts, method: object) -> Iterator[str]:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if (kind := type(method).__name__) not in _METHODS:
        yield f"its weights come through {kind}, and not from a checkpoint in FP8, MXFP4 or NVFP4"
    block = getattr(method, "moe_block_shape", None) or getattr(method, "weight_block_size", None)
    if block and list(block) not in ([BLOCK, BLOCK], [1, 32]):
        yield f"its scale blocks are {list(block)} on this rank, and not {[BLOCK, BLOCK]}"
    if getattr(method, "per_token_activation", False):
        yield "it asks for NVFP4 input scales per token"
    if layer.activation.name not in parameters.ACTIVATIONS:
        yield f"its activation is {layer.activation.name}"
    if config.in_dtype not in checks.HALVES:
        yield f"its input is {config.in_dtype}, and not bf16 or fp16"
    if config.is_lora_enabled:
        yield "LoRA is enabled"
    if parallel.enable_eplb:
        yield "EPLB is enabled"
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        yield f"its all-to-all backend is {parallel.all2all_backend}"
    offload = importlib.import_module("vllm.config").get_current_vllm_config().offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        yield "weights are offloaded"
