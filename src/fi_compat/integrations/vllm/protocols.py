"""The parts of vLLM's configuration and workers that steering reads and sets."""

import enum
from collections.abc import Callable
from typing import Protocol


class HuggingFaceConfig(Protocol):
    architectures: list[str] | None

    def to_dict(self) -> dict[str, object]: ...


class ModelConfig(Protocol):
    hf_config: HuggingFaceConfig
    hf_text_config: HuggingFaceConfig


class ParallelConfig(Protocol):
    tensor_parallel_size: int
    data_parallel_size: int
    enable_expert_parallel: bool


class PassConfig(Protocol):
    fuse_allreduce_rms: object


class CompilationConfig(Protocol):
    pass_config: PassConfig


class Config(Protocol):
    model_config: ModelConfig | None
    parallel_config: ParallelConfig
    compilation_config: CompilationConfig
    additional_config: object
    """A dictionary, unless an out-of-tree platform has put its own object here."""


class Worker(Protocol):
    vllm_config: Config
    load_model: Callable[..., object]
    compile_or_warm_up_model: Callable[..., object]


class WorkerWrapper(Protocol):
    worker: Worker


class GroupedRouter(Protocol):
    routing_method_type: enum.Enum
    num_expert_group: int
    routed_scaling_factor: float
    renormalize: bool
