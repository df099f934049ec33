"""The kernel's operands, as `RowMap` and `WeightMap` in instructions.cuh expect them."""

from torch import Tensor

from fi_compat.backends.triton.hopper import driver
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
    """The tensor cores deal columns to four lanes, two at a time. Each lane is to get a `run`."""
    experts, rows, depth = weights.shape
    in_a_quad = 4 * run
    axes = (
        (depth, 1, BLOCK),
        (2, depth, 2),
        (4, run * depth, 4),
        (run // 2, 2 * depth, run // 2),
        (experts * rows // in_a_quad, in_a_quad * depth, BLOCK // in_a_quad),
    )
    return driver.tensor_map(weights.data_ptr(), axes, fetch)
