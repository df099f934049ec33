"""The drop-in functions for block-scale weights."""

from torch import Tensor

from fi_compat.fused_moe import layers
from fi_compat.fused_moe.arguments import (
    hints_of,
    unpack_choice,
    with_tile_scales,
)
from fi_compat.fused_moe.entry import drop_in
from fi_compat.fused_moe.enums import ActivationType, Fp8QuantizationType
from fi_compat.fused_moe.extras import Extras
from fi_compat.versions.trtllm import kernels

_KERNEL = kernels.BLOCK_FP8
_EXTRAS = Extras(
    "do_finalize",
    "fp8_quantization_type",
    "num_fused_shared_experts",
    "activation_type",
    "routing_replay_out",
    "gemm1_alpha",
    "gemm1_beta",
    "gemm1_clamp_limit",
    "valid_hidden_size",
    "valid_intermediate_size",
    "gemm1_bias",
    "gemm2_bias",
)
_ROUTED_EXTRAS = Extras(
    "do_finalize",
    "gemm1_lora_delta",
    "fp8_quantization_type",
    "activation_type",
    "gemm1_alpha",
    "gemm1_beta",
    "gemm1_clamp_limit",
    "valid_hidden_size",
    "valid_intermediate_size",
)


@drop_in
def trtllm_fp8_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = Fp8QuantizationType.DeepSeekFp8,
    num_fused_shared_experts: int | None = None,
    activation_type: int = ActivationType.Swiglu.value,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    *,
    gemm1_bias: Tensor | None = None,
    gemm2_bias: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
    tile_tokens_dim: int | None = None,
) -> layers.Result:
    """Route from logits and run block-scale FP8 experts, as FlashInfer 0.7.8 documents it."""
    settings = (
        False, num_experts, top_k, n_group, topk_group, intermediate_size, local_expert_offset,
        local_num_experts, routed_scaling_factor, routing_method_type,
        norm_topk_prob, False, use_shuffled_weight, weight_layout, _KERNEL,
    )  # fmt: skip
    given = with_tile_scales(
        gemm1_weights, gemm1_weights_scale, gemm2_weights, gemm2_weights_scale, routing_bias
    )
    inputs = hidden_states, hidden_states_scale, routing_logits
    extras = (
        do_finalize,
        fp8_quantization_type,
        num_fused_shared_experts,
        activation_type,
        routing_replay_out,
        gemm1_alpha,
        gemm1_beta,
        gemm1_clamp_limit,
        valid_hidden_size,
        valid_intermediate_size,
        gemm1_bias,
        gemm2_bias,
    )
    hints = hints_of(enable_pdl, tune_max_num_tokens, workspace_buffer, tile_tokens_dim)
    return layers.call(
        settings,
        given,
        inputs,
        output,
        hints,
        _EXTRAS.that_are_set(extras, hidden_states, intermediate_size),
    )


@drop_in
def trtllm_fp8_block_scale_routed_moe(
    topk_ids: Tensor | tuple[Tensor, Tensor],
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gemm1_lora_delta: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = Fp8QuantizationType.DeepSeekFp8,
    activation_type: int = ActivationType.Swiglu.value,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    tile_tokens_dim: int | None = None,
) -> layers.Result:
    """Run block-scale FP8 experts on a given choice. The routing arguments play no part."""
    settings = (
        True, num_experts, top_k, n_group, topk_group, intermediate_size, local_expert_offset,
        local_num_experts, routed_scaling_factor, routing_method_type,
        True, False, use_shuffled_weight, weight_layout, _KERNEL,
    )  # fmt: skip
    given = with_tile_scales(
        gemm1_weights, gemm1_weights_scale, gemm2_weights, gemm2_weights_scale, None
    )
    inputs = hidden_states, hidden_states_scale, None, *unpack_choice(topk_ids)
    extras = (
        do_finalize,
        gemm1_lora_delta,
        fp8_quantization_type,
        activation_type,
        gemm1_alpha,
        gemm1_beta,
        gemm1_clamp_limit,
        valid_hidden_size,
        valid_intermediate_size,
    )
    hints = hints_of(enable_pdl, tune_max_num_tokens, workspace_buffer, tile_tokens_dim)
    return layers.call(
        settings,
        given,
        inputs,
        output,
        hints,
        _ROUTED_EXTRAS.that_are_set(extras, hidden_states, intermediate_size),
    )
