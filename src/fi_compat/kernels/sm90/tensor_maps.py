"""The kernel's operands, as `RowMap` and each folder's `WeightMap` expect them."""

from typing import NamedTuple

from torch import Tensor

from fi_compat.kernels.sm90.driver import Axes
from fi_compat.spec import BLOCK

_ROOM_IN_L2 = 16 * 2**20
_ROWS_IN_A_GROUP = 64
_ROW_UNIT = 16
"""As in fp4/tiling.cuh."""


class Map(NamedTuple):
    """What `driver.tensor_map` takes."""

    tensor: Tensor
    axes: Axes
    fetch: int


def of_rows(rows: Tensor) -> Map:
    axes = (rows.shape[1], 1, BLOCK), (len(rows), rows.stride(0), _ROWS_IN_A_GROUP)
    return Map(rows, axes, fetch=BLOCK)


def of_bf16_rows(rows: Tensor) -> Map:
    pitch = rows.shape[1] * rows.itemsize
    axes = (pitch, 1, BLOCK), (len(rows), pitch, _ROW_UNIT)
    return Map(rows, axes, fetch=BLOCK)


def of_fp4(weights: Tensor, halves: int) -> Map:
    """A box is one step of a block of one matrix."""
    matrices, rows, pitch = len(weights) * halves, weights.shape[1] // halves, weights.shape[2]
    axes = (pitch, 1, BLOCK // 2), (rows, pitch, BLOCK), (matrices, rows * pitch, 1)
    return Map(weights, axes, fetch=BLOCK)


def of_gate_up(weights: Tensor, halves: int) -> Map:
    """Memory is up to 6% faster for reading two steps' weights at once."""
    return _of_weights(weights, halves, run=16, fetch=2 * BLOCK)


def of_down(weights: Tensor, result_bytes: int) -> Map:
    """Where the results crowd L2, it drops what was read ahead before its use. A row that starts
    inside a line would then read ahead even at one line a time.
    """
    if result_bytes <= _ROOM_IN_L2:
        return _of_weights(weights, 1, run=8, fetch=2 * BLOCK)
    return _of_weights(weights, 1, run=8, fetch=BLOCK // 2 if weights.shape[2] % BLOCK else BLOCK)


def _of_weights(weights: Tensor, halves: int, run: int, fetch: int) -> Map:
    """A box has two neighbouring rows of each `run` of rows in a block of one matrix."""
    matrices, rows, depth = len(weights) * halves, weights.shape[1] // halves, weights.shape[2]
    in_a_matrix = (depth, 1, BLOCK), (run, depth, 2), (rows // run, run * depth, BLOCK // run)
    return Map(weights, (*in_a_matrix, (matrices, rows * depth, 1)), fetch)
