"""The inputs of a verification: plain batches to time, and those that expose known defects."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fi_compat.backends.base import Runner
from fi_compat.cli.verify import defect_triggers
from fi_compat.layer import self_check_inputs
from fi_compat.spec import LayerSpec
from fi_compat.spec.layer import NO_HINTS
from fi_compat.tensors import Batch, ExpertTensors

_DISTINCT_TOKENS = 144
# FlashInfer and our kernels have their own paths for batches of up to 16 tokens.
_FEW, _MANY = 16, 120
# The overall error of a few tokens is a matter of chance, so small batches are judged together.
_ENOUGH_TOKENS, _MOST_CALLS = 48, 24
_LONGEST_TUNED = NO_HINTS.longest_batch
PADDING = 4

Twist = Literal["timed", "strided", "padded", "graph"] | None


class Trial(NamedTuple):
    """Tokens are repeated out of a pool, so that the reference runs once for each pool."""

    name: str
    pool: Batch
    tokens: Tensor
    """[calls, tokens]: places in the pool."""
    twist: Twist
    defect: str | None = None
    """The defect that it sets off, if a named routing may keep that."""
    bias: Tensor | None = None
    """Takes the place of the router's."""

    @property
    def is_plain(self) -> bool:
        """A direct call can be given it as it is."""
        return self.pool.logits is not None and self.twist in (None, "timed")


def for_layer(spec: LayerSpec, stored: ExpertTensors, sizes: Sequence[int]) -> Iterator[Trial]:
    pools = dict(self_check_inputs.batches(spec, stored, ("float32",), True, _DISTINCT_TOKENS))
    hard, pre_routed = pools["from logits"], pools["pre-routed"]
    assert hard.logits is not None
    everyone = torch.arange(_DISTINCT_TOKENS, device=hard.x.device)
    alive = everyone[hard.x.any(-1)]

    def trial(
        name: str, pool: Batch, size: int, twist: Twist = None, among: Tensor = alive
    ) -> Trial:
        return Trial(name, pool, _calls(among, size), twist)

    if spec.routing.score == "softmax":  # A shift changes neither its choice nor its weights.
        plain = hard._replace(logits=(hard.logits + 3).bfloat16())
        low = trial("negative logits", hard, _MANY)
    else:
        # Shift each token's logits, so that their weights differ, unless that changes the choice.
        shift = 0 if spec.routing.ranks_by_score else everyone[:, None] % 17 / 16
        plain = hard._replace(logits=(hard.logits + shift).bfloat16())
        assert plain.logits is not None
        sunk = plain._replace(logits=plain.logits.float() - 200 * (everyone[:, None] % 6 == 1))
        low = trial("sigmoids of zero", sunk, _MANY)

    for size in sizes:
        yield trial(f"{size} token{'s' * (size > 1)}", plain, size, "timed")
    yield low
    yield trial("tokens of zeros", plain, _FEW, among=everyone)
    yield trial("a few topk_ids", pre_routed, _FEW, among=everyone)
    yield trial("many topk_ids", pre_routed, _MANY)
    yield trial("strided input", plain, _MANY, "strided")
    yield trial("NaN padding", plain, _FEW - PADDING, "padded")
    for each in defect_triggers.for_layer(spec, stored.router_bias, _ENOUGH_TOKENS, stored.device):
        pool = plain.take(alive[:_ENOUGH_TOKENS])._replace(logits=each.logits)
        yield Trial(each.name, pool, everyone[None, :_ENOUGH_TOKENS], None, each.defect, each.bias)
    if hard.x.is_cuda:
        yield trial("CUDA graph", plain, _FEW, "graph")


def for_every_tile(runner: Runner, others: Sequence[Trial], tuned: bool) -> Iterator[Trial]:
    """Repeat two of the trials at the sizes where other kernels take over.

    The tuner picks kernels for each power of two.
    """
    by_name = {each.name: each for each in others}
    for pre_routed, like in ((False, by_name["strided input"]), (True, by_name["many topk_ids"])):
        sizes = {*runner.sizes_to_check(pre_routed)}
        if tuned:
            sizes |= {2**power for power in range(_LONGEST_TUNED.bit_length())}
        among = like.tokens.flatten()
        for size in sorted(sizes):
            name = f"{size} token{'s' * (size > 1)}{' of topk_ids' * pre_routed}, for its tile"
            yield Trial(name, like.pool, _calls(among, size), None)


def _calls(among: Tensor, size: int) -> Tensor:
    calls = min(-(-_ENOUGH_TOKENS // size), _MOST_CALLS)
    return among[torch.arange(calls * size, device=among.device) % len(among)].view(calls, size)
