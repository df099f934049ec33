"""What the plug-in reads of SGLang's objects."""

from collections.abc import Callable
from dataclasses import Field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class ServerArgs(Protocol):
    """As the user gave them, or a view of what SGLang has made of them so far."""

    device: str
    tp_size: int
    ep_size: int
    attention_backend: str | None
    prefill_attention_backend: str | None
    decode_attention_backend: str | None


class HfConfig(Protocol):
    architectures: list[str] | None

    def to_dict(self) -> dict[str, object]: ...


class ModelConfig(Protocol):
    hf_config: HfConfig
    hf_text_config: HfConfig
    quantization: str | None


class Scheduler(Protocol):
    server_args: ServerArgs
    run_batch: Callable[..., object]


class Choice(Protocol):
    topk_weights: "Tensor"

    def _replace(self, **changes: object) -> "Choice": ...


class Dispatched(Protocol):
    """A batch as a MoE runner gets it. `topk_output` is a `Choice`, or holds only logits."""

    hidden_states: "Tensor"
    hidden_states_scale: "Tensor | None"
    topk_output: object

    def _replace(self, **changes: object) -> "Dispatched": ...


class QuantInfo(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    routing_method_type: int
    w13_weight: "Tensor"
    gemm1_beta: "Tensor | None"
    gemm1_clamp_limit: "Tensor | None"


class RunnerConfig(Protocol):
    apply_router_weight_on_input: bool
    activation: str
    is_gated: bool
    gemm1_alpha: float | None
    gemm1_beta: float | None
    gemm1_clamp_limit: float | None
    swiglu_limit: float | None


class RunnerBackend(Protocol):
    def is_flashinfer_cutlass(self) -> bool: ...


class Runner(Protocol):
    runner_backend: RunnerBackend


class QuantMethod(Protocol):
    runner: Runner


class Experts(Protocol):
    w13_weight: "Tensor"
    moe_runner_config: RunnerConfig
