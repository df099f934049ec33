"""How one kind of input reaches FlashInfer: the planner's instructions to the trtllm backend."""

from dataclasses import dataclass
from typing import Literal

from fi_compat.spec import Format, LayerSpec

Kernel = Format
LogitsType = Literal["fp32", "bf16", "either", "bf16-in-fp32"]

FUNCTIONS: dict[tuple[Kernel, bool], str] = {
    ("block", False): "trtllm_fp8_block_scale_moe",
    ("block", True): "trtllm_fp8_block_scale_routed_moe",
    ("per-tensor", False): "trtllm_fp8_per_tensor_scale_moe",
    ("per-tensor", True): "trtllm_fp8_per_tensor_scale_routed_moe",
    ("per-channel", False): "trtllm_fp8_per_channel_scale_moe",
    ("per-channel", True): "trtllm_fp8_per_channel_scale_routed_moe",
    ("mxfp8", False): "trtllm_fp8_block_scale_moe",
    ("mxfp8", True): "trtllm_fp8_block_scale_routed_moe",
    ("nvfp4", False): "trtllm_fp4_block_scale_moe",
    ("nvfp4", True): "trtllm_fp4_block_scale_routed_moe",
}
"""FlashInfer's function by kernel, and by whether it takes chosen experts in place of logits."""

ROW_SCALED = frozenset({"per-channel", "mxfp8", "nvfp4"})
"""The kernels whose weights have scales in every row, and whose input has them in every token."""


@dataclass(frozen=True)
class Route:
    """One way to call FlashInfer.

    `native` passes the caller's logits. The others hand over a choice that is already made:

    - `packed`: ids and weights, to the pre-routed function.
    - `topk-logits`: logits that hold each chosen weight, to the TopK method, which uses them raw.
    - `sigmoid-logits`: logits whose sigmoids are in proportion to the weights, to DeepSeekV3.

    Synthetic logits end in spare columns. Those belong to no local expert, so they cost no work,
    and they outrank every expert that was not chosen, so they absorb the kernel's unused picks.
    """

    kind: Literal["native", "packed", "topk-logits", "sigmoid-logits"]
    kernel: Kernel
    method: str
    columns: int
    """Passed as num_experts."""
    top_k: int
    """Passed as top_k."""
    choices: int
    """How many of a token's choices one row carries."""
    rows: int
    """Rows per token. Their results are summed."""
    slice_size: int
    """Local experts per call. The calls' results are summed."""
    calls: int = 1
    offset: int = 0
    """Passed as local_expert_offset: the column of a slice's first expert."""
    logits: LogitsType = "either"
    groups: tuple[int | None, int | None] = (None, None)
    max_tokens: int = 0
    remedies: frozenset[str] = frozenset()
    """Ids of the defects that the backend mends around this call."""
    padded_hidden: int = 0
    """The hidden size that FlashInfer sees, where that is more than the layer's."""

    @property
    def function(self) -> str:
        return FUNCTIONS[self.kernel, self.kind == "packed"]

    @property
    def direct(self) -> bool:
        """FlashInfer's result is the layer's result, with nothing to add up, rescale or trim."""
        whole = self.calls == 1 and self.rows == 1 and not self.padded_hidden
        return whole and self.kind != "sigmoid-logits" and "zero-block-nan" not in self.remedies

    def slices(self, spec: LayerSpec) -> list[slice]:
        starts = range(0, spec.local_experts, self.slice_size)
        return [slice(at, min(at + self.slice_size, spec.local_experts)) for at in starts]


@dataclass(frozen=True)
class Recipe:
    from_logits: Route
    pre_routed: Route | None
    """None only where a drop-in call's options rule it out."""
