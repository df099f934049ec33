"""FlashInfer's quantised and CUTLASS MoE functions, with the newest signatures, on any build.

`from fi_compat.fused_moe import ...` takes the place of `from flashinfer.fused_moe import ...`.
"""

from fi_compat.fused_moe.block import trtllm_fp8_block_scale_moe, trtllm_fp8_block_scale_routed_moe
from fi_compat.fused_moe.cache import replan
from fi_compat.fused_moe.cutlass import cutlass_fused_moe
from fi_compat.fused_moe.enums import (
    ActivationType,
    Fp8QuantizationType,
    RoutingMethodType,
    WeightLayout,
)
from fi_compat.fused_moe.fp4 import trtllm_fp4_block_scale_moe, trtllm_fp4_block_scale_routed_moe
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
    "cutlass_fused_moe",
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
