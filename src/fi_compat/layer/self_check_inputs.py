"""Inputs that are built to expose the known kinds of defect. They leave torch's own seed alone."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fi_compat.numerics import codecs, fp8
from fi_compat.routers import selection
from fi_compat.spec import LayerSpec
from fi_compat.tensors import Batch, ExpertTensors

PATTERN = 6
"""The kinds of token repeat after this many."""


def batches(
    spec: LayerSpec,
    tensors: ExpertTensors,
    logits_types: Sequence[str],
    pre_routed: bool,
    tokens: int = PATTERN,
) -> Iterator[tuple[str, Batch]]:
    generator, device = torch.Generator().manual_seed(0), tensors.device
    x, x_scale = activations(spec, tensors, tokens, generator)
    top_k, first = spec.routing.top_k, spec.expert_offset
    if spec.routing.score != "custom":
        logits = _logits(spec, tensors, tokens, generator)
        for name in logits_types:
            label = "from bf16 logits" if name == "bfloat16" else "from logits"
            yield label, Batch(x, x_scale, logits.to(getattr(torch, name)))
    if pre_routed:
        shape = (tokens, top_k)
        ids = first + torch.randint(spec.local_experts, shape, generator=generator, device="cpu")
        ids[1::PATTERN, 0] = ids[1::PATTERN, -1]
        ids[3::PATTERN, -1], ids[4::PATTERN, 0] = -1, spec.num_experts
        weights = uniform(generator, *shape) + 0.1
        yield "pre-routed", Batch(x, x_scale, None, ids.int().to(device), weights.to(device))


def aimed_at(
    spec: LayerSpec, tensors: ExpertTensors, experts: Sequence[int]
) -> Iterator[tuple[str, Batch]]:
    """Give each of these local experts a token of its own, so that nothing drowns its error."""
    generator, device = torch.Generator().manual_seed(0), tensors.device
    for expert in experts:
        x, x_scale = activations(spec, tensors, PATTERN, generator)
        # `with_own_routing` maps the experts backwards.
        number = spec.local_experts - 1 - expert if spec.mapped else spec.expert_offset + expert
        if spec.routing.score == "custom":
            ids = torch.full((PATTERN, spec.routing.top_k), -1, dtype=torch.int32, device=device)
            ids[:, 0] = number
            batch = Batch(x, x_scale, None, ids, (ids >= 0).float())
        else:
            others = 0 if spec.routing.score == "raw" else -60
            logits = x.new_full((PATTERN, spec.num_experts), others, dtype=torch.bfloat16)
            logits[:, number] = 2
            batch = Batch(x, x_scale, logits)
        yield f"for expert {expert} of this rank, which has very small scales", batch


def with_own_routing(spec: LayerSpec, tensors: ExpertTensors) -> ExpertTensors:
    """Replace the bias and the map, so that it does not matter what the layer's hold."""
    if (bias := tensors.router_bias) is not None:
        small = 0.2 * uniform(torch.Generator().manual_seed(0), spec.num_experts) - 0.1
        tensors = tensors._replace(router_bias=small.bfloat16().to(bias))
    if (expert_map := tensors.expert_map) is not None:
        backwards = spec.local_experts - 1 - torch.arange(spec.num_experts, device=tensors.device)
        tensors = tensors._replace(expert_map=backwards.clamp_min(-1).to(expert_map))
    return tensors


def uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def activations(
    spec: LayerSpec, tensors: ExpertTensors, tokens: int, generator: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    """Uneven in size by token and by column, with a token of zeros."""
    sizes = (0.5 + uniform(generator, tokens, 1)) * (0.5 + uniform(generator, 1, spec.hidden))
    x = (3 * (uniform(generator, tokens, spec.hidden) - 0.5) * sizes).to(tensors.device)
    x[5::PATTERN] = 0
    format, static = spec.format.input, tensors.first.input_scale
    if spec.static_scales:
        x = 32 * format.largest / fp8.LARGEST * x  # Well inside the calibrated range.
        # Not rounded to FP8 first: a backend with dynamic scales would round that grid with a bias.
        if static is not None:
            return (x * static).bfloat16(), None
    elif not spec.drop_in or spec.float_input:
        return x.bfloat16(), None
    if format.input_scale.is_whole:
        return fp8.cast(x), None
    x, scale = codecs.quantize(format, format.input_scale, x)
    return x, (scale.view(torch.uint8) if scale.itemsize == 1 else scale).T


def falling_logits(spec: LayerSpec, order: Tensor) -> Tensor:
    """Negative logits that bf16 holds exactly, near zero where `order` is least."""
    ranks = order.argsort(-1).argsort(-1)
    return (-0.125 - ranks * min(0.375, 3 / spec.routing.top_k)).clamp_min(-6).bfloat16().float()


def _logits(
    spec: LayerSpec, tensors: ExpertTensors, tokens: int, generator: torch.Generator
) -> Tensor:
    """Rows with no choice near a tie, and that meet no defect which a named routing keeps.

    The user is warned of such a defect, and `verify` has inputs of its own for each.
    """
    routing = spec.routing
    order = uniform(generator, 40 * tokens, spec.num_experts)
    order[::2, spec.expert_offset : spec.expert_offset + spec.local_experts] -= 0.5
    logits = falling_logits(spec, order.to(tensors.device))

    def choice(logits: Tensor, bias: Tensor | None) -> Tensor:
        return selection.select(routing, logits, bias)[1].sort().values

    # FlashInfer may round the bias to bf16, and its sigmoid is approximate.
    rounded = None if tensors.router_bias is None else tensors.router_bias.bfloat16().float()
    expected = choice(logits, tensors.router_bias)
    doubts = (choice(logits, rounded) != expected).any(-1).int()
    if routing.ranks_by_score:
        on_scores = dataclasses.replace(routing, bias="scores")
        for _ in range(2):
            jitter = 1e-3 * (uniform(generator, *logits.shape).to(logits.device) - 0.5)
            for nudge in (jitter, -jitter):  # One of the two breaks a tie the other way.
                bias = nudge if rounded is None else rounded + nudge
                nudged = selection.select(on_scores, logits, bias)[1].sort().values
                doubts += (nudged != expected).any(-1)
    doubts += (expected >= 384).sum(-1) > 8  # last-experts-capped
    return logits[doubts.argsort(stable=True)[:tokens]]
