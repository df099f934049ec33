"""The kernel's operands, as `RowMap` and each folder's `WeightMap` expect them."""

from torch import Tensor

from fi_compat.kernels.sm90 import driver
from fi_compat.spec import BLOCK

UNUSED = bytes(driver.MAP_BYTES)
_ROWS_IN_A_GROUP = 64
_ROW_UNIT = 16
"""As in fp4/tiling.cuh."""


def of_rows(rows: Tensor) -> bytes:
    axes = (rows.shape[1], 1, BLOCK), (len(rows), rows.stride(0), _ROWS_IN_A_GROUP)
    return driver.tensor_map(rows.data_ptr(), axes, fetch=BLOCK)


def of_bf16_rows(rows: Tensor) -> bytes:
    pitch = rows.shape[1] * rows.itemsize
    axes = (pitch, 1, BLOCK), (len(rows), pitch, _ROW_UNIT)
    return driver.tensor_map(rows.data_ptr(), axes, fetch=BLOCK)


def of_fp4(weights: Tensor, halves: int) -> bytes:
    """A box is one step of a block of one matrix."""
    matrices, rows, pitch = len(weights) * halves, weights.shape[1] // halves, weights.shape[2]
    axes = (pitch, 1, BLOCK // 2), (rows, pitch, BLOCK), (matrices, rows * pitch, 1)
    return driver.tensor_map(weights.data_ptr(), axes, fetch=BLOCK)


def of_gate_up(weights: Tensor, halves: int) -> bytes:
    """Memory is up to 6% faster for reading two steps' weights at once."""
    return _of_weights(weights, halves, run=16, fetch=2 * BLOCK)


def of_down(weights: Tensor) -> bytes:
    """Here the results crowd L2, which would drop the second step's weights before their use."""
    return _of_weights(weights, 1, run=8, fetch=BLOCK)


def _of_weights(weights: Tensor, halves: int, run: int, fetch: int) -> bytes:
    """A box has two neighbouring rows of each `run` of rows in a block of one matrix."""
    matrices, rows, depth = len(weights) * halves, weights.shape[1] // halves, weights.shape[2]
    in_a_matrix = (depth, 1, BLOCK), (run, depth, 2), (rows // run, run * depth, BLOCK // run)
    return driver.tensor_map(weights.data_ptr(), (*in_a_matrix, (matrices, rows * depth, 1)), fetch)
