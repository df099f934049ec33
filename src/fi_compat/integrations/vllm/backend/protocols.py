"""What we use of vLLM's objects."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn


class Named(Protocol):
    name: str


class ParallelConfig(Protocol):
    dp_size: int
    pcp_size: int
    enable_eplb: bool
    all2all_backend: str
    use_all2all_kernels: bool
    use_moonep_kernels: bool
    use_passthrough_all2all: bool


class MoeConfig(Protocol):
    moe_backend: str
    moe_parallel_config: ParallelConfig
    activation_format: Named
    routing_method: Named
    in_dtype: torch.dtype
    is_lora_enabled: bool
    max_num_tokens: int


class Experts(Protocol):
    """A `RoutedExperts`. Its parameters are read by name."""

    layer_name: str
    moe_config: MoeConfig
    quant_method: object
    global_num_experts: int
    top_k: int
    expert_map: Tensor | None
    apply_router_weight_on_input: bool
    routed_scaling_factor: float
    activation: Named
    swiglu_alpha: float | None
    swiglu_beta: float | None
    swiglu_limit: float | None

    def _expert_routing_tables(self) -> object: ...

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None: ...

    def weight_loader(self, *args: object, **kwargs: object) -> bool | None: ...

    def _save_to_state_dict(self, *args: object) -> None: ...


class OnlineMethod(Protocol):
    """An `OnlineMoEMethodBase`, which loads floats, or another format, to be quantised."""

    def quantize_weights(
        self, layer: Experts, quantize: Callable[[Tensor, Tensor], tuple[Tensor, ...]]
    ) -> tuple[Tensor, ...]: ...

    def _zero_padding(self, layer: Experts, gate_up: Tensor, down: Tensor) -> None: ...

    def release_requantization_source_weights(self, layer: Experts) -> None: ...


class Kernel(Protocol):
    """A `FusedMoEKernel`: dispatch, experts and combine."""

    def apply(self, *args: object, **kwargs: object) -> Tensor: ...


class Runner(Protocol):
    routed_experts: Experts


class MoeModel(Protocol):
    moe_layers: Sequence[Runner]


class ModelState(Protocol):
    """What EPLB keeps for one model."""

    model: MoeModel
    rebalanced: bool
    """True while a background thread is moving its experts."""


class Balancer(Protocol):
    """An `EplbState`."""

    model_states: dict[str, ModelState]
