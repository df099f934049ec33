"""How a token's logits become its experts and their weights."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Routing:
    """The arithmetic of a router. `custom` is a user's own, or a choice made elsewhere."""

    score: Literal["softmax", "sigmoid", "sqrt-softplus", "raw", "custom"]
    top_k: int
    renormalize: bool = False
    scale: float = 1.0
    n_group: int = 1
    topk_group: int = 1
    bias: Literal["scores", "logits", "linear"] | None = None
    """What the bias is added to, for the choice alone. A linear one is part of the logits."""
    weight_on_input: bool = False

    @property
    def grouped(self) -> bool:
        return self.topk_group < self.n_group

    @property
    def ranks_by_score(self) -> bool:
        """Experts are ranked by their scores. Otherwise the logits give the same order."""
        by_group = self.score == "sigmoid" and self.bias is None and self.grouped
        return self.bias == "scores" or by_group
