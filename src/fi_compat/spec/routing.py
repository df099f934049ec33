"""How a token's logits become its experts and their weights."""

from dataclasses import dataclass
from typing import Literal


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
