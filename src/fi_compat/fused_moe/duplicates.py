"""A choice of experts in which no row names an expert twice, for kernels that lose such a place."""

import torch
from torch import Tensor

from fi_compat.kernels.common import availability
from fi_compat.spec import parts
from fi_compat.tensors import is_plain, on_device

_COMPARISONS_PER_PROGRAM = 2048
_WIDEST_FOR_TRITON = 64


def merged(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """An expert's first place gets the sum of its weights, and its others get the id -1."""
    same = ids[:, :, None] == ids[:, None, :]
    total = torch.where(same, weights[:, None, :], 0).sum(-1, dtype=weights.dtype)
    return ids.masked_fill(same.tril(-1).any(-1), -1), total


def merged_quickly(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The same for contiguous int32 and fp32, in one launch where Triton can make it."""
    tokens, top_k = ids.shape
    if top_k > _WIDEST_FOR_TRITON or not availability.launches_on(ids.device):
        return merged(ids, weights)
    from fi_compat.kernels.common.duplicates import merge_duplicates
    from fi_compat.kernels.common.language import FUSED, power_of_two

    # Triton would compile another kernel for other alignments, perhaps during a graph's capture.
    ids, weights = (each if is_plain(each) else each.clone() for each in (ids, weights))
    results, wide = (torch.empty_like(ids), torch.empty_like(weights)), power_of_two(top_k)
    rows = max(1, _COMPARISONS_PER_PROGRAM // wide**2)
    with on_device(ids.device):
        launch = merge_duplicates[parts(tokens, rows),]
        launch(ids, weights, *results, tokens, top_k, wide, rows, **FUSED)
    return results
