"""How one kind of input reaches FlashInfer: the planner's instructions to the trtllm backend."""

from dataclasses import dataclass, replace
from typing import Literal

from fi_compat.spec import LayerSpec, Layout
from fi_compat.versions.trtllm.kernels import Kernel
from fi_compat.versions.trtllm.remedies import Remedy

LogitsType = Literal["fp32", "bf16", "either", "bf16-in-fp32"]
FIRST_LATE, KEPT_LATE = 384, 8
"""last-experts-capped: of its ten picks, the kernel keeps at most eight from this column on."""


@dataclass(frozen=True)
class CallSetup:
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
    min_tokens: int = 1
    max_tokens: int = 0
    remedies: tuple[Remedy, ...] = ()
    """What the backend must do around this call."""
    padded_hidden: int = 0
    """The hidden size that FlashInfer sees, where that is more than the layer's."""
    all_local: bool = False
    """This call has all the experts, and no weight is negative. An expert that is not chosen then
    has a weight of zero, and only the picks beyond `choices` need spare columns."""

    @property
    def most_late(self) -> int | None:
        """How many of a row's choices may lie from `FIRST_LATE` on, where the kernel loses more.

        The others are left out of the logits, and computed by us.
        """
        is_capped = self.all_local and self.top_k == 10 and self.columns > FIRST_LATE + KEPT_LATE
        return KEPT_LATE - (self.top_k - self.choices) if is_capped else None

    @property
    def function(self) -> str:
        return self.kernel.function(pre_routed=self.kind == "packed")

    @property
    def layout(self) -> Layout:
        """How weights lie when we pack them."""
        best = self.kernel.layout
        return replace(best, blocked=False) if Remedy.ROW_MAJOR in self.remedies else best

    @property
    def direct(self) -> bool:
        """FlashInfer's result is the layer's result, with nothing to add up, rescale or trim."""
        whole = self.calls == 1 and self.rows == 1 and not self.padded_hidden
        whole &= self.most_late is None
        return whole and self.kind != "sigmoid-logits" and Remedy.CLEAR_ZEROS not in self.remedies

    @property
    def rounds_logits(self) -> bool:
        return self.kind == "native" and self.logits in ("bf16", "bf16-in-fp32")

    def repairs(self, spec: LayerSpec) -> bool:
        """Are rows of NaN computed again? A drop-in call's dead blocks cannot be muted."""
        return spec.drop_in and not spec.options and Remedy.CLEAR_ZEROS in self.remedies

    def slices(self, spec: LayerSpec) -> list[slice]:
        starts = range(0, spec.local_experts, self.slice_size)
        return [slice(at, min(at + self.slice_size, spec.local_experts)) for at in starts]


@dataclass(frozen=True)
class Recipe:
    from_logits: CallSetup
    pre_routed: CallSetup | None
    """None only where a drop-in call's options rule it out."""
    wide_logits: CallSetup | str | None = None
    """For logits that are not bf16, where `from_logits` would round them: our router's setup, or
    why there is none."""
