"""What the plug-in reads of SGLang's objects."""

from collections.abc import Callable
from typing import Protocol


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
