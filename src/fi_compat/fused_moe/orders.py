"""The orders in which older releases took each function's optional arguments.

The arguments that have no default never moved.
A release that only appended arguments needs no entry: its order begins one that is known.
"""

Order = tuple[str, ...]

_BLOCK = "routing_method_type", "use_shuffled_weight", "weight_layout"
_TILE, _TUNE, _QUANTIZATION = "tile_tokens_dim", "tune_max_num_tokens", "fp8_quantization_type"
_SINCE_0_6_8 = "norm_topk_prob", "routing_replay_out"
_CLAMPS = "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"
_FP4 = "routing_method_type", "do_finalize", "enable_pdl"
_FP4_ORDERS: dict[str, Order] = {
    "0.6.3 to 0.6.10": (*_FP4, "activation_type", "output", _TUNE, *_SINCE_0_6_8),
    "0.6.0 to 0.6.2": (*_FP4, "gated_act_type", "output", _TUNE),
    "0.4.1 to 0.5.3": (_TILE, *_FP4, "gated_act_type", "output", _TUNE),
}
_CUTLASS = (
    *("fc1_expert_biases", "fc2_expert_biases", "input_sf"),
    *("swiglu_alpha", "swiglu_beta", "swiglu_limit", "tp_size", "tp_rank", "ep_size", "ep_rank"),
    *("cluster_size", "cluster_rank", "output", "enable_alltoall", "use_deepseek_fp8_block_scale"),
    *("use_w4_group_scaling", "use_mxfp8_act_scaling", "min_latency_mode"),
)
_CUTLASS_LATER = (
    *(_TUNE, "enable_pdl", "activation_type", "swizzled_input_sf", "use_fused_finalize"),
    *("profile_ids", "workspace_buffer"),
)

OLDER: dict[str, dict[str, Order]] = {
    "trtllm_fp8_block_scale_moe": {
        "0.6.5 to 0.6.14": (
            *(*_BLOCK, "do_finalize", "enable_pdl", _TUNE, _QUANTIZATION, "activation_type"),
            *(*_SINCE_0_6_8, *_CLAMPS, "output"),
        ),
        "0.6.0 to 0.6.4": (*_BLOCK, "enable_pdl", _TUNE, _QUANTIZATION),
        "0.4.1 to 0.5.3": (_TILE, *_BLOCK, "enable_pdl", _TUNE),
    },
    "trtllm_fp8_block_scale_routed_moe": {
        "0.6.5 to 0.6.12": (
            *(*_BLOCK, "do_finalize", "enable_pdl", "output", _TUNE, _QUANTIZATION),
            "activation_type",
        ),
        "0.6.3 and 0.6.4": (*_BLOCK, "enable_pdl", "output", _TUNE, _QUANTIZATION),
    },
    "trtllm_fp8_per_tensor_scale_moe": {
        "0.6.0 to 0.6.4": ("routing_method_type", "enable_pdl", _TUNE, "activation_type"),
        "0.4.1 to 0.5.3": (_TILE, "routing_method_type", "enable_pdl", _TUNE),
    },
    "trtllm_fp4_block_scale_moe": _FP4_ORDERS,
    "trtllm_fp4_block_scale_routed_moe": _FP4_ORDERS,
    "cutlass_fused_moe": {
        "0.6.0 to 0.6.17": (*_CUTLASS, "use_packed_weights", *_CUTLASS_LATER),
        "0.4.1 to 0.5.3": (*_CUTLASS, *_CUTLASS_LATER[:3]),
    },
}
"""By function, and by the releases that had the order, newest first."""
