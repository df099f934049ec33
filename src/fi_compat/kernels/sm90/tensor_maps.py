"""The kernel's operands, as `RowMap` and `WeightMap` in instructions.cuh expect them."""

from torch import Tensor

from fi_compat.kernels.sm90 import driver
from fi_compat.spec import BLOCK

UNUSED = bytes(driver.MAP_BYTES)
_ROWS_IN_A_GROUP = 64


def of_rows(rows: Tensor) -> bytes:
    axes = (rows.shape[1], 1, BLOCK), (len(rows), rows.stride(0), _ROWS_IN_A_GROUP)
    return driver.tensor_map(rows.data_ptr(), axes, fetch=BLOCK)


def of_gate_up(weights: Tensor) -> bytes:
    """Memory is up to 6% faster for reading two steps' weights at once."""
    return _of_weights(weights, run=16, fetch=2 * BLOCK)


def of_down(weights: Tensor) -> bytes:
    """Here the results crowd L2, which would drop the second step's weights before their use."""
    return _of_weights(weights, run=8, fetch=BLOCK)


def _of_weights(weights: Tensor, run: int, fetch: int) -> bytes:
    """A box has two neighbouring rows of each `run` of rows in a block."""
    experts, rows, depth = weights.shape
    axes = (depth, 1, BLOCK), (run, depth, 2), (experts * rows // run, run * depth, BLOCK // run)
    return driver.tensor_map(weights.data_ptr(), axes, fetch)
