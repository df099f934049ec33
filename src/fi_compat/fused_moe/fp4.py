"""The drop-in functions for NVFP4 and MXFP4 weights."""

import enum

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError, UnsupportedError
from fi_compat.fused_moe import layers
from fi_compat.fused_moe.arguments import (
    OMITTED,
    Arguments,
    Given,
    with_output_scales,
    with_tile_scales,
)
from fi_compat.fused_moe.entry import drop_in
from fi_compat.fused_moe.enums import GATED_ACT_TYPES, LINEAR_LAYOUT, ActivationType, by_name
from fi_compat.fused_moe.extras import Extras
from fi_compat.versions.trtllm import kernels
from fi_compat.versions.trtllm.kernels import FP4_EXTRAS, Kernel

_OPTIONS = (
    *FP4_EXTRAS,
    *("do_finalize", "activation_type", "per_token_scale", "routing_replay_out"),
    *("gemm1_lora_delta", "num_fused_shared_experts", "valid_hidden_size"),
    *("valid_intermediate_size", "routing_metadata", "localized_weights", "localized_streams"),
    *("localized_sm_count", "fc2_input_out"),
)
_EXTRAS = Extras(*_OPTIONS)


@drop_in
def trtllm_fp4_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu.value,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    num_fused_shared_experts: int | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    hidden_states_scale_layout: int | None = None,
    workspace_buffer: Tensor | None = None,
    nvfp4_4over6: object = OMITTED,
    localized_weights: list[dict[str, Tensor]] | None = None,
    localized_streams: list[object] | None = None,
    localized_sm_count: int | None = None,
    fc2_input_out: tuple[Tensor, Tensor, Tensor] | None = None,
    *,
    gated_act_type: int | None = None,
    tile_tokens_dim: int | None = None,
) -> list[Tensor]:
    """Route from logits and run FP4 experts, as FlashInfer 0.7.8 documents it."""
    return _run(locals())


@drop_in
def trtllm_fp4_block_scale_routed_moe(
    topk_ids: Tensor | tuple[Tensor, Tensor],
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu.value,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    gemm1_lora_delta: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    num_fused_shared_experts: int | None = None,
    hidden_states_scale_layout: int | None = None,
    workspace_buffer: Tensor | None = None,
    nvfp4_4over6: object = OMITTED,
    routing_metadata: object = None,
    localized_weights: list[dict[str, Tensor]] | None = None,
    localized_streams: list[object] | None = None,
    localized_sm_count: int | None = None,
    fc2_input_out: tuple[Tensor, Tensor, Tensor] | None = None,
    *,
    gated_act_type: int | None = None,
    tile_tokens_dim: int | None = None,
) -> list[Tensor]:
    """Run FP4 experts on a given choice. The routing arguments play no part."""
    return _run(locals())


def _run(given: Arguments) -> list[Tensor]:
    kernel = _kernel(given["hidden_states"], given["hidden_states_scale"])
    layout = given["hidden_states_scale_layout"]
    if layout not in (None, LINEAR_LAYOUT) and not kernel.float_input:
        raise UnsupportedError(
            f"hidden_states_scale_layout is {layout!r}; the kernel reads only layout_linear. "
            "Quantise with is_sf_swizzled_layout=False."
        )
    result = layers.call_by_name(kernel, given, _tensors(kernel, given), _options(given))
    if isinstance(result, Tensor):
        return [result]
    if not given["do_finalize"]:
        result[2] = result[2].flatten()  # Up to 0.5.2 it is [tokens, top_k].
    return result


def _kernel(x: Tensor, x_scale: object) -> Kernel:
    """As in FlashInfer, the input's type tells the weights' format."""
    if checks.tensor("hidden_states", x, (torch.uint8, torch.bfloat16, *checks.FP8)).ndim != 2:
        raise checks.wrong_shape("hidden_states", x, "[tokens, hidden], or half as wide for NVFP4")
    if x.dtype == torch.uint8:
        return kernels.NVFP4
    if x.dtype == torch.bfloat16:
        if x_scale is not None:
            raise InputError("hidden_states_scale is given, but bf16 hidden_states has no scale.")
        return kernels.MXFP4_BF16
    if x_scale is None:
        raise UnsupportedError(
            "hidden_states is FP8 without hidden_states_scale, and fi_compat runs MXFP4 weights "
            "only on MXFP8 or bf16 input. Pass one of those, or call FlashInfer."
        )
    return kernels.MXFP4


def _tensors(kernel: Kernel, given: Arguments) -> Given:
    """MXFP4 weights may come with NVFP4's three factors for each expert, or with none."""
    if not kernel.optional_scales or any(given[n] is not None for n in kernel.optional_scales):
        return with_output_scales(kernels.NVFP4, given)
    names = "gemm1_weights", "gemm1_weights_scale", "gemm2_weights", "gemm2_weights_scale"
    w1, s1, w2, s2 = (given[name] for name in names)
    return with_tile_scales(w1, s1, w2, s2, None if "topk_ids" in given else given["routing_bias"])


def _options(given: Arguments) -> Arguments | None:
    activation = _activation(given["activation_type"], given["gated_act_type"])
    values = tuple(
        activation if name == "activation_type" else given.get(name) for name in _OPTIONS
    )
    options = _EXTRAS.that_are_set(values, given["hidden_states"], given["intermediate_size"])
    recipe = given["nvfp4_4over6"]
    # None overrides the environment's recipe, which only per-token scaling would use.
    if recipe is not OMITTED and (recipe is not None or given["per_token_scale"] is not None):
        return (options or {}) | {"nvfp4_4over6": recipe}
    return options


def _activation(activation_type: object, gated_act_type: object) -> ActivationType:
    """0.6.3 replaced `gated_act_type` by `activation_type`, and SwiGLU went from 0 to 3."""
    if isinstance(activation_type, enum.Enum) and type(activation_type).__name__ == "GatedActType":
        activation_type, gated_act_type = ActivationType.Swiglu, activation_type
    activation = by_name(ActivationType, "activation_type", activation_type)
    if gated_act_type is not None:
        if activation is not ActivationType.Swiglu:
            raise InputError("Got activation_type and gated_act_type; expected only one of them.")
        for activation, number in GATED_ACT_TYPES.items():
            if gated_act_type == number:
                return activation
        raise InputError(f"gated_act_type is {gated_act_type!r}; expected SwiGlu (0) or GeGlu (1).")
    if activation in (ActivationType.Gelu, ActivationType.Relu):
        raise InputError(
            f"activation_type is {activation.value}, which since FlashInfer 0.6.3 means "
            f"{activation.name} and has no FP4 kernel. Pass ActivationType.Swiglu (3) or Geglu "
            f"(4), or gated_act_type={activation.value} for the older meaning."
        )
    return activation
