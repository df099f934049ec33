"""A layer described without tensors: all that the planner needs to know about it."""

from dataclasses import dataclass
from typing import Literal

BLOCK = 128
"""Width of a scale block, for weights and activations."""

Format = Literal["block", "per-tensor", "per-channel", "mxfp8", "nvfp4"]


@dataclass(frozen=True)
class Routing:
    """The arithmetic of a router. `custom` is a user's own, or a choice made elsewhere."""

    score: Literal["softmax", "sigmoid", "raw", "custom"]
    top_k: int
    renormalize: bool = False
    scale: float = 1.0
    n_group: int = 1
    topk_group: int = 1
    bias: Literal["scores", "logits"] | None = None
    """What the selection bias is added to. It never enters the weights."""
    weight_on_input: bool = False

    @property
    def grouped(self) -> bool:
        return self.topk_group < self.n_group

    @property
    def ranks_by_sigmoid(self) -> bool:
        """Experts are ranked by their sigmoids. Otherwise the logits give the same order."""
        needed = self.bias == "scores" or (self.bias is None and self.grouped)
        return self.score == "sigmoid" and needed


@dataclass(frozen=True)
class Layout:
    """How weight rows lie in memory. The default is a checkpoint's: gate rows, then up rows."""

    up_first: bool = False
    interleaved: bool = False
    """Up and gate rows alternate."""
    shuffle: int = 0
    """Rows are shuffled in groups of this many: 0, 16 or 32."""
    blocked: bool = False
    """FlashInfer's BlockMajorK: [E, K / 128, N, 128] in place of [E, N, K]."""


FLASHINFER_BLOCK = Layout(up_first=True)
FLASHINFER_PER_TENSOR = Layout(up_first=True, interleaved=True, shuffle=32)
"""Also that of per-channel, MXFP8 and NVFP4 weights, whose scales move with their rows."""


@dataclass(frozen=True)
class LayerSpec:
    format: Format
    num_experts: int
    local_experts: int
    expert_offset: int
    hidden: int
    intermediate: int
    routing: Routing
    static_scales: bool = False
    """The checkpoint brings calibrated activation scales."""
    given_layout: Layout | None = None
    """Set for drop-in calls, whose weights are used where they lie and never repacked."""
    options: frozenset[str] = frozenset()
    """Arguments of a drop-in call that only FlashInfer's own function can honour."""
    dead_blocks: bool = False
    """Some expert gives zero for 128 consecutive intermediate values, whatever the token."""
    large_bias: bool = False
    """The selection bias exceeds 1 somewhere, the whole range of a sigmoid."""
    tiny_scales: bool = False
    """Some live weight block has a scale below 1e-7."""


def parts(total: int, size: int) -> int:
    """How many pieces of `size` it takes to cover `total`."""
    return -(-total // size)


def round_up(value: int, multiple: int) -> int:
    return parts(value, multiple) * multiple
