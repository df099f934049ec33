"""The drop-in functions for per-tensor weights."""

from torch import Tensor

from fi_compat.backends.pack import Batch
from fi_compat.fused_moe import site
from fi_compat.fused_moe.arguments import hints_of, pack_of, unpack_choice
from fi_compat.fused_moe.enums import ActivationType
from fi_compat.fused_moe.extras import Extras
from fi_compat.fused_moe.positional import in_any_release_s_order

_EXTRAS = Extras("do_finalize", "activation_type", "routing_replay_out", "gemm1_clamp_limit")


@in_any_release_s_order
def trtllm_fp8_per_tensor_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Tensor,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = ActivationType.Swiglu.value,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    tile_tokens_dim: int | None = None,
) -> site.Result:
    """Route from logits and run per-tensor FP8 experts, as FlashInfer 0.7.8 documents it."""
    settings = (
        False, num_experts, top_k, n_group, topk_group, intermediate_size, local_expert_offset,
        local_num_experts, routed_scaling_factor, routing_method_type,
        norm_topk_prob, use_routing_scales_on_input, True, 0, "per-tensor",
    )  # fmt: skip
    pack = pack_of(
        gemm1_weights,
        output1_scales_scalar,
        gemm2_weights,
        output2_scales_scalar,
        routing_bias,
        output1_scales_gate_scalar,
    )
    batch = Batch(hidden_states, None, routing_logits)
    extras = (do_finalize, activation_type, routing_replay_out, gemm1_clamp_limit)
    hints = hints_of(enable_pdl, tune_max_num_tokens, workspace_buffer, tile_tokens_dim)
    return site.call(
        settings,
        pack,
        batch,
        output,
        hints,
        _EXTRAS.that_are_set(extras, hidden_states, intermediate_size),
    )


@in_any_release_s_order
def trtllm_fp8_per_tensor_scale_routed_moe(
    topk_ids: Tensor | tuple[Tensor, Tensor],
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Tensor,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = ActivationType.Swiglu.value,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    tile_tokens_dim: int | None = None,
) -> site.Result:
    """Run per-tensor FP8 experts on a given choice. The routing arguments play no part."""
    settings = (
        True, num_experts, top_k, n_group, topk_group, intermediate_size, local_expert_offset,
        local_num_experts, routed_scaling_factor, routing_method_type,
        True, use_routing_scales_on_input, True, 0, "per-tensor",
    )  # fmt: skip
    pack = pack_of(
        gemm1_weights,
        output1_scales_scalar,
        gemm2_weights,
        output2_scales_scalar,
        None,
        output1_scales_gate_scalar,
    )
    batch = Batch(hidden_states, None, None, *unpack_choice(topk_ids))
    extras = (do_finalize, activation_type, routing_replay_out, gemm1_clamp_limit)
    hints = hints_of(enable_pdl, tune_max_num_tokens, workspace_buffer, tile_tokens_dim)
    return site.call(
        settings,
        pack,
        batch,
        output,
        hints,
        _EXTRAS.that_are_set(extras, hidden_states, intermediate_size),
    )
