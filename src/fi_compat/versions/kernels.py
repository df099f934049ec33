"""FlashInfer's kernel for each weight format: which builds have it, and what it is passed."""

from collections.abc import Iterator

from fi_compat.features import Features
from fi_compat.spec import BLOCK, LayerSpec
from fi_compat.versions.route import FUNCTIONS, Kernel

_BLOCK_SCALES = {"gemm1_weights_scale": "s1", "gemm2_weights_scale": "s2"}
_SCALARS = {
    "output1_scale_scalar": "g1",
    "output1_scale_gate_scalar": "g1_gate",
    "output2_scale_scalar": "g2",
}
SCALES: dict[Kernel, dict[str, str]] = {
    "block": _BLOCK_SCALES,
    "per-tensor": {
        "output1_scales_scalar": "s1",
        "output1_scales_gate_scalar": "s1_gate",
        "output2_scales_scalar": "s2",
    },
    "per-channel": {
        "gemm1_per_channel_weight_scale": "s1",
        "gemm2_per_channel_weight_scale": "s2",
        **_SCALARS,
    },
    "mxfp8": _BLOCK_SCALES,
    "nvfp4": _BLOCK_SCALES | _SCALARS,
}
"""Each kernel's arguments for the weights' scales, and the field of a `Pack` that holds each."""

FP4_EXTRAS = ("gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gemm2_bias")
"""Options that the FP4 functions give no default."""

BY_EXPERT = frozenset(FP4_EXTRAS)
"""The options that hold something for each local expert, and do not depend on who routes."""

_COMMON = {
    *("routing_logits", "topk_ids", "routing_bias", "hidden_states", "gemm1_weights"),
    *("gemm2_weights", "num_experts", "top_k", "n_group", "topk_group", "intermediate_size"),
    *("local_expert_offset", "local_num_experts", "routed_scaling_factor", "routing_method_type"),
    "tile_tokens_dim",
}
_BLOCK_OWN = "hidden_states_scale", "use_shuffled_weight", "weight_layout"
_OWN: dict[Kernel, tuple[str, ...]] = {
    "block": _BLOCK_OWN,
    "per-tensor": ("use_routing_scales_on_input",),
    "per-channel": ("hidden_states_scale", "use_routing_scales_on_input"),
    "mxfp8": (*_BLOCK_OWN, "fp8_quantization_type"),
    "nvfp4": ("hidden_states_scale", *FP4_EXTRAS),
}


def supplied(kernel: Kernel) -> set[str]:
    """The parameters that we know how to fill."""
    return {*_COMMON, *SCALES[kernel], *_OWN[kernel]}


def takes_choices(features: Features, kernel: Kernel) -> bool:
    """Is there a pre-routed function to rely on?

    FP4 always had one. Until block FP8 got its own, in 0.6.3, some of the routing kernels behind
    it could not read packed choices.
    """
    return all(FUNCTIONS[each, True] in features.parameters for each in (kernel, "block"))


def hidden_multiple(features: Features, kernel: Kernel) -> int:
    """The first GEMM reads its input in tiles of this depth, and cannot take part of one."""
    if kernel == "nvfp4" and features.markers.get("fp4-tiles-of-512", True):
        return 512
    return 256 if kernel in ("mxfp8", "nvfp4") else BLOCK


def returns_index_by_token(features: Features) -> bool:
    """Up to 0.5.2, the index of an unfinalized FP4 result is [tokens, top_k] and not flat."""
    return features.markers.get("per-tensor-weights-on-input", False)


def absences(features: Features, spec: LayerSpec) -> Iterator[str]:
    """Say why this build has no kernel for these weights, whoever routes."""
    if spec.format == "per-channel" and not features.markers.get("per-channel-dynamic"):
        yield (
            "this build has no per-channel kernel that scales the intermediate values token by "
            "token; FlashInfer 0.7.1 is the first"
        )
    if spec.format == "mxfp8" and "MxFp8" not in features.enums.get("Fp8QuantizationType", {}):
        yield "this build has no MXFP8 kernel; FlashInfer 0.6.4 is the first"
    if spec.format == "nvfp4" and not spec.static_scales:
        yield (
            "the NVFP4 kernel needs calibrated activation scales; give Nvfp4Weights the "
            "checkpoint's input_scale and down_input_scale, or make them with "
            "Nvfp4Weights.quantize(..., sample=x)"
        )
