"""Decides, as vLLM builds a layer, whether we can run it."""

import importlib
from collections.abc import Callable, Iterator

from fi_compat import checks
from fi_compat.errors import UnsupportedError
from fi_compat.integrations.common import hooks
from fi_compat.integrations.vllm.backend import (
    balancing,
    graphs,
    method,
    parameters,
    quantizing,
    routed_experts,
)
from fi_compat.integrations.vllm.backend.protocols import Experts, MoeConfig
from fi_compat.spec import BLOCK

_LAYERS = "vllm.model_executor.layers"
# These load a checkpoint into the parameters that parameters.py knows. A subclass may not.
_METHODS = (
    *("Fp8MoEMethod", "GptOssMxfp4MoEMethod", "Mxfp4MoEMethod", "MarlinMxfp4MoEMethod"),
    *("ModelOptFp8MoEMethod", "ModelOptMxFp8FusedMoE", "ModelOptNvFp4FusedMoE"),
    *("CompressedTensorsW8A8Fp8MoEMethod", "CompressedTensorsW8A8Mxfp8MoEMethod"),
    *("CompressedTensorsW4A4Nvfp4MoEMethod", "CompressedTensorsW4A4Mxfp4MoEMethod"),
    "CompressedTensorsW4A8Mxfp4MoEMethod",
)


def method_for(layer: Experts, make: Callable[[], object]) -> object:
    """`make` gives vLLM's own quantisation method. Ours still loads the weights through it."""
    theirs = _without_a_kernel(make)
    if any(each.__name__ == "UnquantizedFusedMoEMethod" for each in type(theirs).__mro__):
        # As an MTP layer often is.
        hooks.warn("Some experts are not quantised, so vLLM chooses its own kernel for those.")
        layer.moe_config.moe_backend = "auto"
        return make()
    if _block_of(theirs, "weight_block_size") == [BLOCK, BLOCK]:
        # vLLM would cut the scale blocks that ranks share, or refuse them. It can also pad a rank.
        fp8 = importlib.import_module(f"{_LAYERS}.fused_moe.oracle.fp8")
        if fp8.pad_tp_shard_to_weight_blocks(layer.moe_config, [BLOCK, BLOCK]):
            theirs = _without_a_kernel(make)
    if lacking := [*_about_the_layer(layer, theirs), *_about_the_deployment(layer.moe_config)]:
        raise UnsupportedError(
            f"--moe-backend fi_compat cannot run {layer.layer_name}: {'; '.join(lacking)}. "
            "Start vLLM without that option."
        )
    graphs.install()
    balancing.install()
    routed_experts.extend(layer)
    return method.extended(theirs)


def _without_a_kernel(make: Callable[[], object]) -> object:
    module = importlib.import_module(f"{_LAYERS}.quantization.online.requantization")
    with module.skip_checkpoint_backend_selection():
        return make()


def _block_of(theirs: object, name: str) -> list[int]:
    """The scale blocks of a checkpoint. Quantisation at load makes its own, on each rank."""
    return [] if quantizing.is_asked_by(theirs) else list(getattr(theirs, name, None) or ())


def _about_the_layer(layer: Experts, theirs: object) -> Iterator[str]:
    if (kind := type(theirs).__name__) not in _METHODS and not quantizing.is_asked_by(theirs):
        yield f"its weights come through {kind}, which is not vLLM's usual FP8, MXFP4 or NVFP4"
    if "process_weights_after_loading" in vars(theirs):
        yield f"its {kind} has been given another step after loading"
    block = _block_of(theirs, "moe_block_shape") or _block_of(theirs, "weight_block_size")
    if block and block not in ([BLOCK, BLOCK], [1, 32]):
        yield f"its scale blocks are {block} on this rank, and not {[BLOCK, BLOCK]}"
    if block == [BLOCK, BLOCK] and parameters.is_interleaved(layer):
        yield "its scale blocks hold gate and up rows in turn"
    if getattr(theirs, "per_token_activation", False):
        yield "it asks for NVFP4 input scales per token"
    if layer.activation.name not in parameters.ACTIVATIONS:
        yield f"its activation is {layer.activation.name}"
    if layer.activation.name == "SWIGLUSTEP" and not (
        layer.swiglu_alpha in (None, 1) and layer.swiglu_beta in (None, 0)
    ):
        yield "its activation is SWIGLUSTEP with an alpha or a beta"
    if layer.moe_config.in_dtype not in checks.HALVES:
        yield f"its input is {layer.moe_config.in_dtype}, and not bf16 or fp16"


def _about_the_deployment(config: MoeConfig) -> Iterator[str]:
    whole = importlib.import_module("vllm.config").get_current_vllm_config()
    parallel = config.moe_parallel_config
    about = f"its all-to-all backend, {parallel.all2all_backend},"
    others = "allgather_reducescatter, deepep_high_throughput and deepep_v2 do"
    if config.activation_format.name == "BatchedExperts" or parallel.use_moonep_kernels:
        yield f"{about} delivers tokens grouped by expert, and not a row for each as {others}"
    if parallel.use_passthrough_all2all:
        yield f"{about} leaves it to the experts to send tokens between ranks"
    if whole.parallel_config.enable_elastic_ep:
        yield "elastic EP would change the number of experts under captured graphs"
    if parallel.enable_eplb and whole.parallel_config.enable_fault_tolerance:
        yield "fault tolerance would place EPLB's experts without telling us"
    if config.is_lora_enabled:
        yield "LoRA is enabled"
    if whole.offload_config.uva.cpu_offload_gb or whole.offload_config.prefetch.offload_group_size:
        yield "weights are offloaded"
