"""Cuts each expert's queue of rows into the tiles of a grouped GEMM."""

import triton.language as tl

from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    device_function,
    kernel,
    let_next_start,
    wait_for_previous,
)


@device_function
def find_tile(
    tile: Value, counts: Value, apart: Value, LOCAL_WIDE: constexpr, ROWS: constexpr
) -> Value:
    """Return a tile's expert (LOCAL_WIDE past the last tile) and its places in that queue.

    Tiles are numbered expert by expert, so neighbouring programs find their weights in L2.
    """
    tiles = tl.cdiv(tl.load(counts + apart * tl.arange(0, LOCAL_WIDE)), ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    slot = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    return tl.sum(before.to(tl.int32), 0), slot


@kernel("apart", "capacity")
def list_tiles(
    counts: Value,
    apart: Value,
    queues: Value,
    capacity: Value,
    tile_experts: Value,
    tile_pairs: Value,
    LOCAL_WIDE: constexpr,
    ROWS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Write the tables that `gate_up` writes as it goes, for the GEMMs that need them first."""
    tile = tl.program_id(0)
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)
    expert, slot = find_tile(tile, counts, apart, LOCAL_WIDE, ROWS)
    tl.store(tile_experts + tile, tl.where(expert < LOCAL_WIDE, expert, -1))
    if expert < LOCAL_WIDE:
        queue = queues + expert.to(tl.int64) * capacity
        pair = tl.load(queue + slot, slot < tl.load(counts + apart * expert), -1)
        tl.store(tile_pairs + tile * ROWS + tl.arange(0, ROWS), pair)
