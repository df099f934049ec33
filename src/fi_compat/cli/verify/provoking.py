"""Logits that set off the routing defects which a plan may leave in place."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.layer import hard_inputs
from fi_compat.routers import selection
from fi_compat.spec import LayerSpec

_CANDIDATES_PER_TOKEN = 40
_FIRST_CAPPED = 384


class Provocation(NamedTuple):
    defect: str
    name: str
    logits: Tensor
    bias: Tensor | None
    """Takes the place of the layer's own."""


def for_layer(
    spec: LayerSpec, bias: Tensor | None, tokens: int, device: torch.device
) -> Iterator[Provocation]:
    routing, generator = spec.routing, torch.Generator().manual_seed(0)
    order = hard_inputs.uniform(generator, _CANDIDATES_PER_TOKEN * tokens, spec.num_experts)

    def made(defect: str, name: str, logits: Tensor, bias: Tensor | None) -> Provocation:
        candidates = logits.bfloat16().float().to(device)
        return Provocation(
            defect, name, _clearest(spec, candidates, bias, generator)[:tokens], bias
        )

    if routing.top_k > 8 and spec.num_experts > _FIRST_CAPPED + 8:
        last_first = order - (torch.arange(spec.num_experts) >= _FIRST_CAPPED).float()
        logits = hard_inputs.falling_logits(spec, last_first)
        yield made("last-experts-capped", "the last experts", logits, bias)
    if routing.score == "sigmoid":
        logits = hard_inputs.falling_logits(spec, order) - 14
        zeros = None if bias is None else torch.zeros_like(bias)
        yield made("sigmoid-through-tanh", "logits below -14", logits, zeros)
    if routing.bias == "scores" and bias is not None:
        # Adding a constant to the bias changes no right answer.
        ordinary, centred = torch.special.ndtri(order.clamp_min(1e-9)), bias - bias.mean()
        yield made("large-bias", "a bias near 7", ordinary, centred + 7)
        if routing.grouped:
            yield made("grouped-bias-rounded", "a bias near 0.8", ordinary, centred + 0.8)


def _clearest(
    spec: LayerSpec, logits: Tensor, bias: Tensor | None, generator: torch.Generator
) -> Tensor:
    """Order rows by how far from a tie they are, and then first those that a bf16 bias spoils."""

    def differs(other: Tensor, other_bias: Tensor | None) -> Tensor:
        first, second = (
            selection.select(spec.routing, *each)[1].sort().values
            for each in ((logits, bias), (other, other_bias))
        )
        return (first != second).any(-1).int()

    doubts = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)
    for _ in range(2):
        jitter = 4e-3 * (hard_inputs.uniform(generator, *logits.shape).to(logits.device) - 0.5)
        doubts += differs(logits + jitter, bias) + differs(logits - jitter, bias)
    spoiled = differs(logits, None if bias is None else bias.bfloat16())
    return logits[(2 * doubts - spoiled).argsort(stable=True)]
