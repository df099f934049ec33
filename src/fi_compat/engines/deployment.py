"""What an engine's choices depend on: the model, the GPU, the ranks and the user's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fi_compat.spec.activations import Activation, SwiGLU

Layer = Literal["attention", "MLA", "sparse MLA", "DeepSeek-V4", "GDN"]

_MLA = {"kv_lora_rank": 512}
# By the start of a built-in model's name, its architecture and the keys that `layers_of` reads.
_BUILT_IN: dict[str, tuple[str, dict[str, int]]] = {
    "qwen3-next": ("Qwen3NextForCausalLM", {"linear_key_head_dim": 128}),
    "qwen3-vl": ("Qwen3VLMoeForConditionalGeneration", {}),
    "qwen3-omni": ("Qwen3OmniMoeForConditionalGeneration", {}),
    "qwen3": ("Qwen3MoeForCausalLM", {}),
    "deepseek-v3": ("DeepseekV3ForCausalLM", _MLA),
    "deepseek-v2": ("DeepseekV2ForCausalLM", _MLA),
    "kimi-k2": ("DeepseekV3ForCausalLM", _MLA),
    "llama4": ("Llama4ForConditionalGeneration", {}),
}


@dataclass(frozen=True)
class Deployment:
    layers: frozenset[Layer]
    """The model's kinds of layer, beside MoE."""
    format: str | None
    """Its experts' format: `bf16` if they are not quantised, and None if it has no experts."""
    capability: tuple[int, int] | None
    """The GPU's compute capability. None for a CPU."""
    tensor_ranks: int = 1
    """The number of ranks that an all-reduce sums over."""
    expert_parallel: bool = False
    settings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Environment variables, and the engine's options as its command line spells them."""
    architecture: str = ""
    """The model's class, as its config.json names it. Empty if that is unknown."""
    activation: type[Activation] = SwiGLU
    has_terms: bool = False
    """The activation has a limit, an alpha or a beta. Only the command line knows these two."""

    @property
    def major(self) -> int:
        """9 for Hopper, 10 for a B200 or B300, 12 for RTX Blackwell, and 0 for a CPU."""
        return self.capability[0] if self.capability else 0


def layers_of(config: Mapping[str, object]) -> frozenset[Layer]:
    """`config` is the part of a config.json that describes the language model."""
    found: set[Layer] = {"GDN"} if config.get("linear_key_head_dim") else set()
    if str(config.get("model_type")).startswith("deepseek_v4"):
        found.add("DeepSeek-V4")
    elif config.get("kv_lora_rank"):
        found.add("sparse MLA" if config.get("index_topk") else "MLA")
    else:
        found.add("attention")
    return frozenset(found)


def built_in(name: str) -> tuple[str, frozenset[Layer]]:
    """Return the architecture of a model that the command line knows by name, and its layers."""
    architecture, config = next(each for key, each in _BUILT_IN.items() if name.startswith(key))
    return architecture, layers_of(config)
