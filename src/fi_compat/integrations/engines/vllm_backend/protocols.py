"""What we use of vLLM's objects."""

from typing import Protocol

import torch
from torch import Tensor


class Named(Protocol):
    name: str


class ParallelConfig(Protocol):
    enable_eplb: bool
    all2all_backend: str
    use_all2all_kernels: bool
    use_ag_rs_all2all_kernels: bool


class MoeConfig(Protocol):
    moe_backend: str
    moe_parallel_config: ParallelConfig
    in_dtype: torch.dtype
    is_lora_enabled: bool
    max_num_tokens: int


class Experts(Protocol):
    """A `RoutedExperts`. Its parameters are read by name."""

    layer_name: str
    moe_config: MoeConfig
    global_num_experts: int
    top_k: int
    expert_map: Tensor | None
    apply_router_weight_on_input: bool
    activation: Named
    swiglu_alpha: float | None
    swiglu_beta: float | None
    swiglu_limit: float | None
