"""Runs a few hard tokens through a backend, on the real device, against the reference."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from fi_compat import fp8, microscaling, selection
from fi_compat.backends.pack import Batch, Pack, Runner
from fi_compat.backends.reference import ReferenceRunner
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.versions.route import Route

OVERALL_TOLERANCE = 0.08
ROW_TOLERANCE = 0.15
# Rounding to NVFP4 costs about 0.1. The reference rounds too, but the least difference before that
# step can make the two round independently, which leaves them 0.1 x sqrt(2) apart.
_NVFP4_TOLERANCE = 0.16, 0.25
_TOKENS = 6
# FlashInfer and our kernels switch implementation with the batch size. Repeating the same tokens
# reaches the larger ones without giving the reference more experts to dequantise.
_BATCH_SIZES = (2, _TOKENS, 50 * _TOKENS)


def errors(got: Tensor, expected: Tensor) -> tuple[float, float]:
    """Return the relative L2 error overall and in the worst row. NaN counts as infinite."""
    miss = (got.double() - expected.double()).norm(dim=-1)
    size = expected.double().norm(dim=-1)
    # A row that should be zero is judged against the others, not against itself.
    floor = (1e-4 * size.max()).clamp_min(1e-30)
    ratios = miss.norm() / size.norm().clamp_min(floor), (miss / size.clamp_min(floor)).max()
    overall, row = (ratio.nan_to_num(torch.inf, torch.inf).item() for ratio in ratios)
    return overall, row


def tolerance(spec: LayerSpec) -> tuple[float, float]:
    """The largest `errors` that are right, against `reference_for` this layer."""
    return _NVFP4_TOLERANCE if spec.format == "nvfp4" else (OVERALL_TOLERANCE, ROW_TOLERANCE)


def reference_for(spec: LayerSpec, route: Route | None) -> ReferenceRunner:
    """The reference, rounding as `route`'s kernel does where its scales are static."""
    if route is None or route.kernel not in ("per-tensor", "nvfp4"):
        return ReferenceRunner(spec)
    return ReferenceRunner(spec, rounds=True, native=route.kind == "native")


@dataclasses.dataclass(frozen=True)
class Outcome:
    mismatch: str | None = None
    conclusive: bool = True
    """False where these weights give only zeros or NaN, so that agreement shows nothing."""


def run(
    spec: LayerSpec,
    runner: Runner,
    pack: Pack,
    reference: Runner,
    source: Pack,
    pre_routed: bool,
    triton: bool,
) -> Outcome:
    """Compare `runner` on `pack` with `reference` on `source`, the same weights as stored."""
    sizes = set(_BATCH_SIZES)
    if triton:  # Its kernels for long batches start at 25 tokens per expert.
        sizes.add(max(*sizes, _TOKENS * parts(5 * spec.num_experts, spec.routing.top_k)))
    conclusive, allowed = False, tolerance(spec)
    for label, batch in hard_batches(spec, source, pre_routed):
        expected = reference(source, batch, None)
        if not (expected.isfinite().all() and expected.any()):
            continue
        conclusive = True
        for size in sorted(sizes):
            tokens = torch.arange(size, device=expected.device) % _TOKENS
            overall, row = errors(runner(pack, take(batch, tokens), None), expected[tokens])
            # Two rows say too little about the overall error to hold it to the tighter bound.
            if row > allowed[1] or (overall > allowed[0] and size >= _TOKENS):
                return Outcome(
                    f"on {size} tokens {label}, the relative error against the reference is "
                    f"{overall:.2g} overall and {row:.2g} in the worst row "
                    f"(allowed: {allowed[0]} and {allowed[1]})"
                )
    return Outcome(conclusive=conclusive)


def take(batch: Batch, tokens: Tensor) -> Batch:
    x = batch.x.view(torch.uint8)[tokens].view(batch.x.dtype)
    x_scale = None if batch.x_scale is None else batch.x_scale[:, tokens].contiguous()
    return Batch(x, x_scale, *(None if each is None else each[tokens] for each in batch[2:]))


def hard_batches(
    spec: LayerSpec, pack: Pack, pre_routed: bool, tokens: int = _TOKENS
) -> Iterator[tuple[str, Batch]]:
    """Yield the inputs that expose the known kinds of defect. Leaves torch's own seed alone."""
    generator, device = torch.Generator().manual_seed(0), pack.w1.device
    x, x_scale = _activations(spec, pack, tokens, generator)
    top_k, first = spec.routing.top_k, spec.expert_offset
    if spec.routing.score != "custom":
        logits = _logits(spec, pack, tokens, generator)
        yield "from logits", Batch(x, x_scale, logits)
    if pre_routed:
        shape = (tokens, top_k)
        ids = first + torch.randint(spec.local_experts, shape, generator=generator, device="cpu")
        ids[1::6, 0] = ids[1::6, -1]
        ids[3::6, -1], ids[4::6, 0] = -1, spec.num_experts
        weights = _uniform(generator, *shape) + 0.1
        yield "pre-routed", Batch(x, x_scale, None, ids.int().to(device), weights.to(device))


def _uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def _activations(
    spec: LayerSpec, pack: Pack, tokens: int, generator: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    sizes = (0.5 + _uniform(generator, tokens, 1)) * (0.5 + _uniform(generator, 1, spec.hidden))
    x = (3 * (_uniform(generator, tokens, spec.hidden) - 0.5) * sizes).to(pack.w1.device)
    x[5::6] = 0
    if spec.format == "nvfp4" and spec.static_scales:
        x = 32 * microscaling.FP4_LARGEST * x
        if pack.input_scale is not None:
            return (x * pack.input_scale).bfloat16(), None
        x, scale = microscaling.quantize_nvfp4(x, 1.0)
        return x, scale.view(torch.uint8).T
    if spec.static_scales:
        x = 32 * x  # Well inside the calibrated range, whatever that is.
        # Not rounded to FP8 first: a backend with dynamic scales would round that grid with a bias.
        return (
            fp8.cast(x) if pack.input_scale is None else (x * pack.input_scale).bfloat16()
        ), None
    if spec.given_layout is None:
        return x.bfloat16(), None
    x, scale = fp8.quantize(x, 1, spec.hidden if spec.format == "per-channel" else BLOCK)
    return x, scale.T


def _logits(spec: LayerSpec, pack: Pack, tokens: int, generator: torch.Generator) -> Tensor:
    """Rows of negative logits with the best near zero, kept only where no choice is near a tie."""
    routing, candidates = spec.routing, 40 * tokens
    order = _uniform(generator, candidates, spec.num_experts)
    order[::2, spec.expert_offset : spec.expert_offset + spec.local_experts] -= 0.5
    ranks = order.argsort(-1).argsort(-1).to(pack.w1.device)
    logits = (-0.125 - ranks * min(0.375, 3 / routing.top_k)).clamp_min(-6).bfloat16().float()

    def choice(logits: Tensor, bias: Tensor | None) -> Tensor:
        return selection.select(routing, logits, bias)[1].sort().values

    # FlashInfer may round the bias to bf16, and its sigmoid is approximate.
    rounded = None if pack.bias is None else pack.bias.bfloat16().float()
    expected = choice(logits, pack.bias)
    doubts = (choice(logits, rounded) != expected).any(-1).int()
    if routing.ranks_by_sigmoid:
        on_scores = dataclasses.replace(routing, bias="scores")
        for _ in range(4):
            jitter = 1e-3 * (_uniform(generator, *logits.shape).to(logits.device) - 0.5)
            bias = jitter if rounded is None else rounded + jitter
            jittered = selection.select(on_scores, logits, bias)[1].sort().values
            doubts += (jittered != expected).any(-1)
    # last-experts-capped is left in place and warned of, so it must not fail the check.
    doubts += (expected >= 384).sum(-1) > 8
    return logits[doubts.argsort(stable=True)[:tokens]]
