"""Copies one rank's part out of whole tensors."""

import torch
from torch import Tensor

from fi_compat.numerics.microscaling import E8M0_ONE
from fi_compat.spec.sharding import Share


def blank(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, scale: bool) -> Tensor:
    """Padding: zeros for weights, and ones for their scales."""
    one = E8M0_ONE if dtype == torch.uint8 else 1
    return torch.full(shape, one if scale else 0, dtype=dtype, device=device)


def tiles(values: range, size: int) -> slice:
    """Where `values` lie along an axis that has one entry for every `size` of them."""
    return slice(values.start // size, -(-values.stop // size))


def experts(whole: Tensor, share: Share) -> Tensor:
    """Cut a tensor that has no intermediate axis. A single value serves every expert."""
    mine = whole if whole.numel() == 1 else whole[share.experts.start : share.experts.stop]
    return mine.detach().clone(memory_format=torch.contiguous_format)


def gate_up(
    whole: Tensor, share: Share, intermediate: int, scale: bool = False, *, halves: int
) -> Tensor:
    """Cut [E, gate rows and up rows, ...], each half on its own."""
    split = torch.unflatten(whole, 1, (halves, whole.shape[1] // halves))
    return _third_axis(split, share, intermediate, scale).flatten(1, 2)


def down_bias(whole: Tensor, share: Share) -> Tensor:
    """The ranks' outputs are summed, so only the first of a TP group keeps it."""
    mine = experts(whole, share)
    return mine.zero_() if share.inner.start else mine


def down(whole: Tensor, share: Share, intermediate: int, scale: bool = False) -> Tensor:
    """Cut [E, rows, columns] along its columns."""
    return _third_axis(whole, share, intermediate, scale)


def _third_axis(whole: Tensor, share: Share, intermediate: int, scale: bool) -> Tensor:
    size = intermediate // whole.shape[2]
    mine = whole.detach()[share.experts.start : share.experts.stop, :, tiles(share.inner, size)]
    shape = *mine.shape[:2], share.width // size, *mine.shape[3:]
    padded = blank(shape, whole.dtype, whole.device, scale)
    padded[:, :, : mine.shape[2]] = mine
    return padded
