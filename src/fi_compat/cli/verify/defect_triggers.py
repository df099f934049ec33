"""Logits that set off the routing defects of FlashInfer's own routing."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.layer import self_check_inputs
from fi_compat.routers import selection
from fi_compat.spec import LayerSpec
from fi_compat.versions.trtllm.call_setup import FIRST_LATE, KEPT_LATE

_CANDIDATES_PER_TOKEN = 40


class Trigger(NamedTuple):
    defect: str
    name: str
    logits: Tensor
    bias: Tensor | None
    """Takes the place of the layer's own."""


def for_layer(
    spec: LayerSpec, bias: Tensor | None, tokens: int, device: torch.device
) -> Iterator[Trigger]:
    routing, generator = spec.routing, torch.Generator().manual_seed(0)
    order = self_check_inputs.uniform(generator, _CANDIDATES_PER_TOKEN * tokens, spec.num_experts)

    def made(defect: str, name: str, logits: Tensor, bias: Tensor | None) -> Trigger:
        candidates = logits.bfloat16().to(device)
        return Trigger(defect, name, _clearest(spec, candidates, bias, generator)[:tokens], bias)

    if not routing.ranks_by_score:  # A score's last digit may differ between two right answers.
        raw = (torch.special.ndtri(order.clamp_min(1e-9)) - 5).to(device)
        spoiled = _differs(spec, (raw, bias), (raw.bfloat16(), bias))
        nearest = raw[spoiled.argsort(descending=True, stable=True)[:tokens]]
        yield Trigger("logits-rounded", "near ties in fp32", nearest, bias)
    if routing.top_k > KEPT_LATE and spec.num_experts > FIRST_LATE + KEPT_LATE:
        last_first = order - (torch.arange(spec.num_experts) >= FIRST_LATE).float()
        logits = self_check_inputs.falling_logits(spec, last_first)
        yield made("last-experts-capped", "the last experts", logits, bias)
    if routing.score == "sigmoid":
        logits = self_check_inputs.falling_logits(spec, order) - 14
        zeros = None if bias is None else torch.zeros_like(bias)
        yield made("sigmoid-through-tanh", "logits below -14", logits, zeros)
    if routing.bias == "scores" and bias is not None:
        # Adding a constant to the bias changes no right answer.
        ordinary, centred = torch.special.ndtri(order.clamp_min(1e-9)), bias - bias.mean()
        yield made("large-bias", "a bias near 7", ordinary, centred + 7)
        if routing.grouped:
            yield made("grouped-bias-rounded", "a bias near 0.8", ordinary, centred + 0.8)


def _differs(spec: LayerSpec, *inputs: tuple[Tensor, Tensor | None]) -> Tensor:
    """1 for each row where the two pairs of logits and bias choose other experts."""
    first, second = (selection.select(spec.routing, *each)[1].sort().values for each in inputs)
    return (first != second).any(-1).int()


def _clearest(
    spec: LayerSpec, logits: Tensor, bias: Tensor | None, generator: torch.Generator
) -> Tensor:
    """Order rows by how far from a tie they are, and then first those that a bf16 bias spoils."""

    def differs(other: Tensor, other_bias: Tensor | None) -> Tensor:
        return _differs(spec, (logits, bias), (other, other_bias))

    doubts = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)
    for _ in range(2):
        jitter = 4e-3 * (
            self_check_inputs.uniform(generator, *logits.shape).to(logits.device) - 0.5
        )
        doubts += differs(logits + jitter, bias) + differs(logits - jitter, bias)
    spoiled = differs(logits, None if bias is None else bias.bfloat16())
    return logits[(2 * doubts - spoiled).argsort(stable=True)]
