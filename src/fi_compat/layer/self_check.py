"""The self-check: a few hard tokens on a layer's own weights, against the reference.

Its outcome speaks of that layer alone. A miss on so few tokens can be bad luck in rounding, so it
counts only if it comes back with other activations, and if rounding does not explain it.
"""

import dataclasses
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from fi_compat.backends.base import Runner
from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.layer import self_check_inputs
from fi_compat.layer.executor import Executor
from fi_compat.layer.self_check_inputs import PATTERN
from fi_compat.numerics import codecs
from fi_compat.tensors import Batch, ExpertTensors

# FlashInfer and our kernels switch implementation with the batch size. Repeating the same tokens
# reaches the larger ones without giving the reference more experts to dequantise.
_BATCH_SIZES = (2, PATTERN, 50 * PATTERN)
_SECOND_LOOKS = 15
_MOST_SUSPECTS = 4
_ROWS_AT_ONCE = 1024
_FP8_NOISE = 0.046
"""Uniform noise of this relative size has the variance of rounding to FP8."""
_LEAST_ROW = 1e-20
"""Behind a smaller output, intermediate values may have underflowed."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    mismatch: str | None = None
    conclusive: bool = True
    """False where these weights cannot tell a sound kernel from a defective one."""


def is_wanted(asked: bool | None) -> bool:
    if asked is not None:
        return asked
    return os.environ.get("FI_COMPAT_SELF_CHECK", "1").lower() not in ("0", "false", "off")


def errors(got: Tensor, expected: Tensor) -> tuple[float, float]:
    """Return the relative L2 error overall and in the worst row. NaN counts as infinite."""
    overall, rows = _errors(got, expected)
    return overall.item(), rows.max().item()


def reference_for(executor: Executor) -> ReferenceRunner:
    """The reference, rounding as the executor's kernel does where its scales are static."""
    rounds, native = (
        executor.choice.assessment.rounds_statically,
        executor.choice.routing == "native",
    )
    return ReferenceRunner(executor.spec, rounds, native=rounds and native)


def run(executor: Executor, loaded: ExpertTensors, stored: ExpertTensors) -> Outcome:
    """Compare the executor on `loaded` with the reference on `stored`, the same weights."""
    spec, runner = executor.spec, executor.runner
    suspects = suspects_in(executor, stored)
    loaded, stored = (self_check_inputs.with_own_routing(spec, each) for each in (loaded, stored))
    with runner.untuned():
        return Comparison(runner, loaded, reference_for(executor), stored).outcome(suspects)


def suspects_in(executor: Executor, stored: ExpertTensors) -> list[int]:
    """The experts whose values call for a look of their own."""
    found = executor.backend.suspect_experts(executor.choice.assessment, executor.spec, stored)
    return found[:_MOST_SUSPECTS]


@dataclasses.dataclass(frozen=True)
class Comparison:
    runner: Runner
    loaded: ExpertTensors
    reference: ReferenceRunner
    stored: ExpertTensors

    def outcome(self, suspects: Sequence[int] = ()) -> Outcome:
        spec = self.reference.spec
        # A drop-in call from logits is never given a choice instead.
        pre_routed = not spec.drop_in or spec.routing.score == "custom"
        general = dict(
            self_check_inputs.batches(spec, self.stored, self.runner.logits_types, pre_routed)
        )
        batches = general | dict(self_check_inputs.aimed_at(spec, self.stored, suspects))
        answers = [self.reference(self.stored, batch, None) for batch in batches.values()]
        conclusive = is_telling = _is_telling(torch.cat(answers[: len(general)]))
        for (label, batch), expected in zip(batches.items(), answers, strict=True):
            sizes = {*_BATCH_SIZES, *self.runner.sizes_to_check(batch.logits is None)}
            for size in sorted(sizes) if label in general else [PATTERN]:
                # Placeholders are run too: that compiles the kernels, and shows what raises.
                tokens = torch.arange(size, device=expected.device) % PATTERN
                got = self.runner(self.loaded, batch.take(tokens), None)
                first = errors(got, expected[tokens])
                if not (is_telling and any(self._beyond(first, size))):
                    continue
                usual, of_rounding = self._look_again(batch, tokens)
                overall, row = first if torch.inf in first else usual
                beyond = self._beyond((overall, row), size)
                if (beyond[0] and overall > of_rounding[0]) or (beyond[1] and row > of_rounding[1]):
                    allowed = spec.format.tolerance
                    return Outcome(
                        f"on {size} tokens {label}, the relative error against the reference is "
                        f"{overall:.2g} overall and {row:.2g} in the worst row "
                        f"(allowed: {allowed[0]} and {allowed[1]})"
                    )
                conclusive &= not any(beyond)
        return Outcome(conclusive=conclusive)

    def _beyond(self, found: tuple[float, float], size: int) -> tuple[bool, bool]:
        """Two rows say too little about the overall error to hold it to the tighter bound."""
        allowed = self.reference.spec.format.tolerance
        return found[0] > allowed[0] and size >= PATTERN, found[1] > allowed[1]

    def _look_again(
        self, batch: Batch, tokens: Tensor
    ) -> tuple[tuple[float, float], tuple[float, float]]:
        """Keep the routing, and draw other activations. A defect comes back, and luck does not.

        Returns the usual errors, and the most that rounding explains with these weights: twice
        what rounding the input alone costs, since a kernel rounds up to three times.
        """
        spec, count = self.reference.spec, _SECOND_LOOKS * PATTERN
        generator = torch.Generator().manual_seed(1)
        x, x_scale = self_check_inputs.activations(spec, self.stored, count, generator)
        pool = batch.take(torch.arange(count, device=x.device) % PATTERN)
        pool = pool._replace(x=x, x_scale=x_scale)
        looks = [tokens + start for start in range(0, count, PATTERN)]
        expected = self.reference(self.stored, pool, None)
        found = [
            _errors(self.runner(self.loaded, pool.take(look), None), expected[look])
            for look in looks
        ]

        x = codecs.dequantize(spec.format, x, None if x_scale is None else x_scale.T)
        noise = _FP8_NOISE * (2 * self_check_inputs.uniform(generator, *x.shape).to(x.device) - 1)
        exact, noisy = (
            ReferenceRunner(spec)(self.stored, pool._replace(x=each, x_scale=None), None)
            for each in (x, x * (1 + noise))
        )
        overall, row = _usual([_errors(noisy[look], exact[look]) for look in looks])
        return _usual(found), (2 * overall, 2 * row)


def _errors(got: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    # In pieces, since an engine sizes its cache by the memory that its first call takes.
    pieces = zip(*(torch.split(each, _ROWS_AT_ONCE) for each in (got, expected)), strict=True)
    norms = [((a.double() - b.double()).norm(dim=-1), b.double().norm(dim=-1)) for a, b in pieces]
    miss, size = (torch.cat(each) for each in zip(*norms, strict=True))
    # A row that should be zero is judged against the others, not against itself.
    floor = (1e-4 * size.max()).clamp_min(1e-30)
    overall, rows = miss.norm() / size.norm().clamp_min(floor), miss / size.clamp_min(floor)
    return overall.nan_to_num(torch.inf, torch.inf), rows.nan_to_num(torch.inf, torch.inf)


def _usual(looks: list[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """The median of the overall errors, and the worst of the rows' medians."""
    overall, rows = (torch.stack(each) for each in zip(*looks, strict=True))
    return overall.median().item(), rows.median(0).values.max().item()


def _is_telling(expected: Tensor) -> bool:
    """Placeholders give zeros, NaN, or one direction whatever the token and its experts."""
    sizes = expected.double().norm(dim=-1, keepdim=True)
    live = (expected / sizes)[sizes[:, 0] > _LEAST_ROW]
    if len(live) < 2 or not sizes.isfinite().all():
        return False
    cosines = (live[1:] * live[:-1]).sum(-1)
    return bool(cosines.abs().median() < 0.9)
