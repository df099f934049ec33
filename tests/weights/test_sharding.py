import itertools
import re
from dataclasses import replace

import pytest
import torch

import fi_compat as fc
from fi_compat import models
from fi_compat.spec import formats, sharding
from fi_compat.weights import sizes_of
from tests.support import dense, oracle, problems

IDS = torch.tensor([[0, 1], [2, 0], [1, 2]])
MIX = torch.tensor([[0.7, 0.3], [0.4, 0.6], [0.5, 0.5]])


def uneven(format, inner, experts=3, hidden=128):
    """Sizes differ from row to row and column to column, so a scale out of place shows."""
    random = problems.generator(inner)

    def matrices(rows, columns):
        sizes = [torch.rand(shape, generator=random) * 3 for shape in ((rows, 1), (columns,))]
        values = torch.randn(experts, rows, columns, generator=random) * sizes[0] * sizes[1]
        return values * torch.linspace(1, 2, experts).view(-1, 1, 1) / columns**0.5

    return dense.KINDS[format].quantize(matrices(2 * inner, hidden), matrices(hidden, inner))


def shards(weights, tp, ep):
    return [weights.shard(t, tp, e, ep) for t, e in itertools.product(range(tp), range(ep))]


@pytest.mark.parametrize(
    ("format", "inner", "tp", "ep"),
    [
        ("block", 768, 4, 1),  # Qwen3-30B
        ("block", 768, 8, 1),
        ("block", 1536, 8, 1),  # Qwen3-235B
        ("block", 512, 8, 1),  # Qwen3-Next
        *((format, 128, *sizes) for format in dense.KINDS for sizes in [(1, 2), (3, 2), (11, 1)]),
        ("per-tensor", 41, 2, 3),
        ("per-channel", 41, 5, 1),
    ],
)
def test_ranks_sum_to_the_whole_exactly(format, inner, tp, ep):
    weights, x = uneven(format, inner), problems.activations(3, 128)
    parts = shards(weights, tp, ep)
    total = sum(dense.output(part, x, IDS, MIX) for part in parts)
    assert oracle.relative_errors(total, dense.output(weights, x, IDS, MIX))[1] < 1e-5

    spec = replace(models.named("qwen3-30b-a3b"), format=formats.named(format), intermediate=inner)
    spec = replace(spec, num_experts=3, local_experts=3)
    for part, (t, e) in zip(parts, itertools.product(range(tp), range(ep)), strict=True):
        told = sharding.shard(spec, t, tp, e, ep)
        assert sizes_of(part) == (told.local_experts, 128, told.intermediate)
        assert (part.num_experts, part.expert_offset) == (3, told.expert_offset)
        assert part.down.numel() <= parts[0].down.numel()


@pytest.mark.parametrize(
    ("model", "tp", "widths"),
    [
        ("qwen3-30b-a3b", 4, [256, 256, 128, 128]),
        ("qwen3-235b-a22b", 8, [256] * 4 + [128] * 4),
        ("qwen3-next-80b", 8, [128] * 8),
        ("deepseek-v3", 8, [256] * 8),
    ],
)
def test_no_rank_is_wider_than_an_even_split_padded_to_blocks(model, tp, widths):
    spec = models.named(model)
    assert [sharding.shard(spec, rank, tp).intermediate for rank in range(tp)] == widths


@pytest.mark.parametrize("format", dense.KINDS)
def test_a_shard_owns_its_memory(format):
    weights = uneven(format, 128)
    for part in weights.shard(ep_size=2), weights.shard(tp_size=2):
        for name, tensor in vars(part).items():
            if isinstance(tensor, torch.Tensor):
                assert tensor.untyped_storage().nbytes() == tensor.nbytes
                assert tensor.data_ptr() != getattr(weights, name).data_ptr()


def test_a_share_can_be_shared_again_with_its_static_scales():
    whole = problems.experts(8, 128, 128, "static").weights()
    part = whole.shard(ep_rank=1, ep_size=2).shard(ep_rank=1, ep_size=2)
    assert (part.num_experts, part.expert_offset) == (8, 6)
    assert torch.equal(part.down_input_scale, whole.down_input_scale[6:])
    assert torch.equal(part.input_scale, whole.input_scale)


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ({"tp_rank": 2, "tp_size": 2}, "tp_rank is 2; expected less than tp_size=2"),
        ({"ep_rank": -1}, "ep_rank is -1; expected an integer of at least 0"),
        ({"tp_size": 2.0}, "tp_size is 2.0"),
        ({"ep_size": 5}, "at most the 4 experts"),
        ({"tp_size": 65}, "leaves some rank none"),
    ],
)
def test_bad_ranks(ranks, message):
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        problems.experts(4, 128, 128).weights().shard(**ranks)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("format", "inner", "tp"),
    [("block", 768, 4), ("block", 256, 4), ("per-tensor", 128, 3), ("per-channel", 128, 3)],
)
def test_prepared_ranks_sum_to_the_whole(format, inner, tp, device):
    stored = problems.experts(3, 128, inner, format, device)
    x, ids, mix = problems.activations(3, 128, device), IDS.to(device), MIX.to(device)
    layers = [fc.prepare(part, fc.Router(2)) for part in shards(stored.weights(), tp, 2)]
    total = sum(fc.fp8_moe(x, each, topk_ids=ids, topk_weights=mix).float() for each in layers)
    oracle.assert_right(total, oracle.experts(x, *stored.dense, ids, mix))
