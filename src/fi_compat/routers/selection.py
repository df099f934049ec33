"""The arithmetic of the built-in routers, in fp32 PyTorch."""

import torch
from torch import Tensor

from fi_compat.errors import InputError
from fi_compat.spec import Routing

SUM_FLOOR = 1e-20
"""Added to the sum of scores, as DeepSeek's own router does."""


def check_fit(routing: Routing, num_experts: int) -> None:
    if routing.top_k > num_experts:
        raise InputError(f"top_k is {routing.top_k}; expected at most the {num_experts} experts.")
    if num_experts % routing.n_group:
        raise InputError(
            f"n_group is {routing.n_group}; expected a divisor of the {num_experts} experts."
        )
    kept = num_experts // routing.n_group * routing.topk_group
    if routing.top_k > kept:
        raise InputError(
            f"top_k is {routing.top_k}, but topk_group={routing.topk_group} of "
            f"n_group={routing.n_group} keeps only {kept} experts. Raise topk_group."
        )


def select(routing: Routing, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return fp32 weights and int32 ids, best first. Ids are distinct whatever the logits hold."""
    logits = logits.float()
    if routing.bias == "linear" and bias is not None:
        logits, bias = logits + bias.float(), None
    ranking = _scores(routing, logits) if routing.ranks_by_score else logits
    if bias is not None:
        ranking = ranking + bias.float()
    if routing.grouped:
        ranking = _keep_best_groups(routing, ranking)
    ids = _best(ranking, routing.top_k)
    return weigh(routing, logits, ids), ids.int()


def weigh(routing: Routing, logits: Tensor, ids: Tensor) -> Tensor:
    weights = logits.gather(-1, ids)
    if routing.score == "softmax":
        weights = weights.softmax(-1) if routing.renormalize else logits.softmax(-1).gather(-1, ids)
    elif routing.score != "raw":
        weights = _scores(routing, weights)
        if routing.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + SUM_FLOOR)
    return weights * routing.scale


def _scores(routing: Routing, logits: Tensor) -> Tensor:
    if routing.score == "sqrt-softplus":
        return torch.nn.functional.softplus(logits).sqrt()
    return logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()


def _best(scores: Tensor, count: int) -> Tensor:
    # A stable sort gives a tie to the lower index, as FlashInfer does. topk promises no order.
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _keep_best_groups(routing: Routing, ranking: Tensor) -> Tensor:
    groups = torch.unflatten(ranking, -1, (routing.n_group, ranking.shape[-1] // routing.n_group))
    # DeepSeek-V3 rates a group by its two best sigmoids, DeepSeek-V2 by its best softmax.
    members = min(2 if routing.score == "sigmoid" else 1, groups.shape[-1])
    ratings = groups.topk(members, dim=-1).values.sum(-1)
    dropped = torch.ones_like(ratings, dtype=torch.bool)
    dropped = dropped.scatter(-1, _best(ratings, routing.topk_group), False)
    return groups.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
