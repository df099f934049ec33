"""FlashInfer's FP8 and NVFP4 MoE functions, with the newest signatures, on any installed build.

`from fi_compat.fused_moe import ...` takes the place of `from flashinfer.fused_moe import ...`.
"""

from fi_compat.fused_moe.block import trtllm_fp8_block_scale_moe, trtllm_fp8_block_scale_routed_moe
from fi_compat.fused_moe.enums import (
    ActivationType,
    Fp8QuantizationType,
    RoutingMethodType,
    WeightLayout,
)
from fi_compat.fused_moe.fp4 import trtllm_fp4_block_scale_moe, trtllm_fp4_block_scale_routed_moe
from fi_compat.fused_moe.layers import replan
from fi_compat.fused_moe.per_channel import (
    trtllm_fp8_per_channel_scale_moe,
    trtllm_fp8_per_channel_scale_routed_moe,
)
from fi_compat.fused_moe.per_tensor import (
    trtllm_fp8_per_tensor_scale_moe,
    trtllm_fp8_per_tensor_scale_routed_moe,
)

__all__ = [
    "ActivationType",
    "Fp8QuantizationType",
    "RoutingMethodType",
    "WeightLayout",
    "replan",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
    "trtllm_fp8_per_channel_scale_moe",
    "trtllm_fp8_per_channel_scale_routed_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_fp8_per_tensor_scale_routed_moe",
]
