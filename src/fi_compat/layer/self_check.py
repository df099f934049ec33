"""The self-check: a few tokens, built to expose known kinds of defect, against the reference."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from fi_compat.backends.base import Runner
from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.backends.tensors import Batch, ExpertTensors
from fi_compat.layer.executor import Executor
from fi_compat.numerics import codecs, fp8
from fi_compat.routers import selection
from fi_compat.spec import LayerSpec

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


def reference_for(executor: Executor) -> ReferenceRunner:
    """The reference, rounding as the executor's kernel does where its scales are static."""
    rounds, native = (
        executor.choice.assessment.rounds_statically,
        executor.choice.routing == "native",
    )
    return ReferenceRunner(executor.spec, rounds, native=rounds and native)


@dataclasses.dataclass(frozen=True)
class Outcome:
    mismatch: str | None = None
    conclusive: bool = True
    """False where these weights give only zeros or NaN, so that agreement shows nothing."""


def of_executor(executor: Executor, loaded: ExpertTensors, stored: ExpertTensors) -> Outcome:
    with executor.runner.untuned():
        return run(executor.spec, executor.runner, loaded, reference_for(executor), stored)


def run(
    spec: LayerSpec, runner: Runner, loaded: ExpertTensors, reference: Runner, stored: ExpertTensors
) -> Outcome:
    """Compare `runner` on `loaded` with `reference` on `stored`, which are the same weights."""
    sizes = {*_BATCH_SIZES, *(max(size, *_BATCH_SIZES) for size in runner.sizes_to_check)}
    # A drop-in call from logits is never given a choice instead.
    pre_routed = spec.given_layout is None or spec.routing.score == "custom"
    conclusive, allowed = False, spec.format.tolerance
    for label, batch in hard_batches(spec, stored, pre_routed):
        expected = reference(stored, batch, None)
        if not (expected.isfinite().all() and expected.any()):
            continue
        conclusive = True
        for size in sorted(sizes):
            tokens = torch.arange(size, device=expected.device) % _TOKENS
            overall, row = errors(runner(loaded, take(batch, tokens), None), expected[tokens])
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
    spec: LayerSpec, tensors: ExpertTensors, pre_routed: bool, tokens: int = _TOKENS
) -> Iterator[tuple[str, Batch]]:
    """Yield the inputs that expose the known kinds of defect. Leaves torch's own seed alone."""
    generator, device = torch.Generator().manual_seed(0), tensors.device
    x, x_scale = _activations(spec, tensors, tokens, generator)
    top_k, first = spec.routing.top_k, spec.expert_offset
    if spec.routing.score != "custom":
        logits = _logits(spec, tensors, tokens, generator)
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
    spec: LayerSpec, tensors: ExpertTensors, tokens: int, generator: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    sizes = (0.5 + _uniform(generator, tokens, 1)) * (0.5 + _uniform(generator, 1, spec.hidden))
    x = (3 * (_uniform(generator, tokens, spec.hidden) - 0.5) * sizes).to(tensors.device)
    x[5::6] = 0
    format, static = spec.format, tensors.first.input_scale
    if spec.static_scales:
        x = 32 * format.largest / fp8.LARGEST * x  # Well inside the calibrated range.
        # Not rounded to FP8 first: a backend with dynamic scales would round that grid with a bias.
        if static is not None:
            return (x * static).bfloat16(), None
    elif spec.given_layout is None:
        return x.bfloat16(), None
    if format.input_scale.is_whole:
        return fp8.cast(x), None
    x, scale = codecs.quantize(format, format.input_scale, x)
    return x, (scale.view(torch.uint8) if scale.itemsize == 1 else scale).T


def _logits(
    spec: LayerSpec, tensors: ExpertTensors, tokens: int, generator: torch.Generator
) -> Tensor:
    """Rows of negative logits with the best near zero, kept only where no choice is near a tie."""
    routing, candidates = spec.routing, 40 * tokens
    order = _uniform(generator, candidates, spec.num_experts)
    order[::2, spec.expert_offset : spec.expert_offset + spec.local_experts] -= 0.5
    ranks = order.argsort(-1).argsort(-1).to(tensors.device)
    logits = (-0.125 - ranks * min(0.375, 3 / routing.top_k)).clamp_min(-6).bfloat16().float()

    def choice(logits: Tensor, bias: Tensor | None) -> Tensor:
        return selection.select(routing, logits, bias)[1].sort().values

    # FlashInfer may round the bias to bf16, and its sigmoid is approximate.
    rounded = None if tensors.router_bias is None else tensors.router_bias.bfloat16().float()
    expected = choice(logits, tensors.router_bias)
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
