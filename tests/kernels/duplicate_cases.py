"""The kernel that merges a token's repeated choices, beside PyTorch's operations."""

from unittest import mock

import torch

from fi_compat.fused_moe import duplicates
from tests.support import problems


def check_merging(device):
    for top_k in (1, 10):
        ids = torch.randint(-1, 6, (19, top_k), generator=problems.generator(0), dtype=torch.int32)
        weights = torch.rand(ids.shape, generator=problems.generator(1))
        with mock.patch.object(duplicates, "merged", side_effect=AssertionError("not the kernel")):
            got = duplicates.merged_quickly(ids.to(device), weights.to(device))
        on_cpu = tuple(each.cpu() for each in got)
        torch.testing.assert_close(on_cpu, duplicates.merged(ids, weights))
