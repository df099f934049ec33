"""The drop-in functions for per-tensor weights."""

from torch import Tensor

from fi_compat.fused_moe import layers
from fi_compat.fused_moe.arguments import Arguments, with_output_scales
from fi_compat.fused_moe.entry import drop_in
from fi_compat.fused_moe.enums import ActivationType
from fi_compat.fused_moe.extras import Extras
from fi_compat.versions.trtllm import kernels

_OPTIONS = "do_finalize", "activation_type", "routing_replay_out", "gemm1_clamp_limit"
_EXTRAS = Extras(*_OPTIONS)


@drop_in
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
) -> layers.Result:
    """Route from logits and run per-tensor FP8 experts, as FlashInfer 0.7.8 documents it."""
    return _run(locals())


@drop_in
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
) -> layers.Result:
    """Run per-tensor FP8 experts on a given choice. The routing arguments play no part."""
    return _run(locals())


def _run(given: Arguments) -> layers.Result:
    kernel, extras = kernels.PER_TENSOR_FP8, tuple(map(given.get, _OPTIONS))
    options = _EXTRAS.that_are_set(extras, given["hidden_states"], given["intermediate_size"])
    return layers.call_by_name(kernel, given, with_output_scales(kernel, given), options)
