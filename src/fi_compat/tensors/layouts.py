"""Moves weight matrices between a checkpoint's row order and FlashInfer's layouts."""

import torch
from torch import Tensor

from fi_compat.spec import BLOCK, Layout, parts


def stored_rows(layout: Layout, rows: int, gated: bool, device: torch.device) -> Tensor:
    """Say where each checkpoint row lies. `gated`: the matrix is gate rows, then up rows."""
    place = torch.arange(rows, device=device)
    if gated:
        half = rows // 2
        is_second = (place < half) == layout.up_first
        place = (
            2 * (place % half) + is_second
            if layout.interleaved
            else place % half + half * is_second
        )
    if layout.shuffle:
        within, lanes = place % layout.shuffle, layout.shuffle // 8
        place = place - within + within % lanes * 8 + within // lanes
    return place


def read(matrix: Tensor, layout: Layout, gated: bool) -> Tensor:
    """Return one expert's matrix in the checkpoint's layout."""
    if layout == Layout():
        return matrix
    data = matrix.view(torch.uint8)
    if layout.blocked:
        data = data.transpose(0, 1).flatten(1)
    return data[stored_rows(layout, len(data), gated, data.device)].view(matrix.dtype)


def write(matrices: Tensor, layout: Layout, gated: bool, shape: tuple[int, int]) -> Tensor:
    """Copy [E, N, K] into a layout, zero-padded to `shape`; gate and up pad separately."""
    experts, rows, columns = matrices.shape
    data = matrices.view(torch.uint8) if matrices.itemsize == 1 else matrices
    halves = 2 if gated else 1
    padding = 0, shape[1] - columns, 0, (shape[0] - rows) // halves
    source = stored_rows(layout, shape[0], gated, data.device).argsort()
    sizes = (shape[1] // BLOCK, shape[0], BLOCK) if layout.blocked else shape
    stored = data.new_empty((experts, *sizes))
    by_row = stored.transpose(1, 2) if layout.blocked else stored
    # A few experts at a time keep the temporary copies small. Rows are gathered, since a CPU
    # scatters them byte by byte.
    step = parts(experts, 16)
    for first in range(0, experts, step):
        some = torch.unflatten(data[first : first + step], 1, (halves, -1))
        ordered = torch.nn.functional.pad(some, padding).flatten(1, 2).index_select(1, source)
        by_row[first : first + step] = ordered.view(-1, *by_row.shape[1:])
    return stored.view(matrices.dtype)


def unwrite(stored: Tensor, layout: Layout, gated: bool, shape: tuple[int, int]) -> Tensor:
    """Invert `write`, and drop the padding beyond `shape`."""
    data = stored.view(torch.uint8) if stored.itemsize == 1 else stored
    if layout.blocked:
        data = data.transpose(1, 2)
    place = stored_rows(layout, data.shape[1], gated, stored.device)
    if gated:
        place = place.view(2, -1)[:, : shape[0] // 2].flatten()
    rows = data.index_select(1, place[: shape[0]]).flatten(2)
    return rows[:, :, : shape[1]].contiguous().view(stored.dtype)


def as_blocked(stored: Tensor, layout: Layout) -> Tensor:
    """A view of the same memory as [E, K / 128, N, 128]. The rows keep their stored order."""
    return stored if layout.blocked else torch.unflatten(stored, 2, (-1, BLOCK)).transpose(1, 2)


def unshuffle(by_row: Tensor, group: int) -> Tensor:
    """Undo the shuffle of [E, N], which holds one value for each stored row."""
    return by_row.view(len(by_row), -1, group // 8, 8).transpose(2, 3).flatten(1)


def swizzle(scales: Tensor) -> Tensor:
    """Store [..., N, G] scale bytes in tiles of 128 x 4, in which rows 32 apart are adjacent."""
    *experts, rows, groups = scales.shape
    tiles = scales.view(torch.uint8).view(*experts, rows // 128, 4, 32, groups // 4, 4)
    return tiles.transpose(-4, -2).reshape(scales.shape).view(scales.dtype)


def unswizzle(scales: Tensor) -> Tensor:
    *experts, rows, groups = scales.shape
    tiles = scales.view(torch.uint8).view(*experts, rows // 128, groups // 4, 32, 4, 4)
    return tiles.transpose(-4, -2).reshape(scales.shape).view(scales.dtype)
