"""The kernel that sorts input for the Hopper kernel, beside a gather of the unsorted input."""

import torch

from fi_compat.spec import LayerSpec, Routing, gpus
from fi_compat.spec.formats import BLOCK_FP8, PER_CHANNEL_FP8
from fi_compat.tensors import Batch, ExpertTensors
from tests.support import problems
from tests.support.oracle import FP8

_TOKENS, _TOP_K, _LOCAL = 5, 3, 3


def check_sorting():
    for format, hidden, blocks in ((BLOCK_FP8, 384, 3), (PER_CHANNEL_FP8, 144, 1)):
        spec = LayerSpec(format, 9, _LOCAL, 2, hidden, 128, Routing("softmax", _TOP_K, True))
        x = problems.activations(_TOKENS, hidden)
        scales = torch.rand(blocks, _TOKENS, generator=problems.generator(0))
        _check(spec, x, None)
        _check(spec, x.to(FP8), scales)


def _check(spec, x, x_scale):
    from fi_compat.kernels.common.operands import Operands
    from fi_compat.kernels.common.scratch import Scratch
    from fi_compat.kernels.sm90.fp8_launch import HopperFp8Path

    logits = torch.randn(_TOKENS, spec.num_experts, generator=problems.generator(1))
    logits[1, 2 : 2 + _LOCAL] = -9  # This token has no local expert.
    out = torch.empty(x.shape, dtype=torch.bfloat16)
    given = Operands(ExpertTensors(None, None), None, None, Batch(x, x_scale, logits), out)
    scratch = Scratch(lambda size: torch.ones(size, dtype=torch.uint8), None)
    path = HopperFp8Path(spec, gpus.named("sm_89"))  # The interpreter cannot overlap kernels.
    plain = path._dispatch_fp8(given, scratch)
    got = path._dispatch_sorted(given, scratch, out.repeat(_TOP_K, 1))

    counts, *other_counters = got.queues.counts.view(-1, got.queues.apart).T
    assert [each.tolist() for each in other_counters] == [[0] * len(counts)] * 2
    tokens = torch.cat([got.queues.pairs[n, : counts[n]] for n in range(_LOCAL)]) // _TOP_K
    assert len(tokens) == (plain.ids >= 0).sum() > _LOCAL
    assert got.x[: len(tokens)].view(torch.uint8).equal(plain.x.view(torch.uint8)[tokens])
    columns = tokens if spec.format is PER_CHANNEL_FP8 else slice(len(tokens))
    assert got.x_scale[:, columns].equal(plain.x_scale[:, tokens])
