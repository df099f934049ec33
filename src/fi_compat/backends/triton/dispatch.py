"""The triton backend's first and last kernels: from tokens to experts, and back."""

import torch
import triton.language as tl
from torch import Tensor

from fi_compat.backends.tensors import Batch, ExpertTensors
from fi_compat.backends.triton import choosing
from fi_compat.backends.triton.choosing import choose
from fi_compat.backends.triton.language import (
    FUSED,
    Value,
    constexpr,
    kernel,
    let_next_start,
    load_where,
    quantize,
    wait_for_previous,
)
from fi_compat.spec import LayerSpec


def route(spec: LayerSpec, tensors: ExpertTensors, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Launch the router alone. Returns weights and local ids."""
    shape = len(logits), spec.routing.top_k
    weights = logits.new_empty(shape, dtype=torch.float32)
    ids = logits.new_empty(shape, dtype=torch.int32)
    route_and_quantize[len(logits),](
        **choosing.arguments(spec, tensors, Batch(logits, None, logits)),
        ids=ids,
        weights=weights,
        **dict.fromkeys(("counts", "queues", "x", "x_out", "x_scale_out")),
        **dict.fromkeys(("capacity", "x_stride", "HIDDEN", "PARTS", "BLOCKS"), 0),
        OVERLAP=False,
        num_warps=1,
        **FUSED,
    )
    return weights, ids


@kernel()
def clear(counts: Value, LOCAL_WIDE: constexpr, OVERLAP: constexpr) -> None:
    let_next_start(OVERLAP)
    tl.store(counts + tl.arange(0, LOCAL_WIDE), 0)


@kernel("capacity", "first_expert")
def route_and_quantize(
    inputs: Value,
    strides: Value,
    scale: Value,
    first_expert: Value,
    ids: Value,
    weights: Value,
    counts: Value,
    queues: Value,
    capacity: Value,
    x: Value,
    x_stride: Value,
    x_out: Value,
    x_scale_out: Value,
    ROUTER: constexpr,
    LOCAL: constexpr,
    K: constexpr,
    K_WIDE: constexpr,
    ON_INPUT: constexpr,
    HIDDEN: constexpr,
    PARTS: constexpr,
    BLOCKS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Of each token's 1 + PARTS programs the first routes, and the others quantise BLOCKS blocks.

    Each choice joins its expert's queue, in any order: a row's result does not depend on its place.
    """
    let_next_start(OVERLAP)
    token = (tl.program_id(0) // (1 + PARTS)).to(tl.int64)
    role = tl.program_id(0) % (1 + PARTS)
    if role == 0:
        local, weight = choose(
            token, inputs, strides, scale, first_expert, ROUTER, LOCAL, K, K_WIDE, ON_INPUT
        )
        place = tl.arange(0, K_WIDE)
        pair = token * K + place
        tl.store(ids + pair, local, place < K)
        tl.store(weights + pair, weight, place < K)
        if counts is not None:
            wait_for_previous(OVERLAP)
            slot = tl.atomic_add(counts + local, 1, local >= 0, sem="relaxed")
            tl.store(queues + local.to(tl.int64) * capacity + slot, pair.to(tl.int32), local >= 0)
    elif PARTS > 0:
        block = (role - 1) * BLOCKS + tl.arange(0, BLOCKS)
        column = block[:, None] * 128 + tl.arange(0, 128)[None, :]
        values = load_where(
            x + token * x_stride + column, column < HIDDEN, HIDDEN % (128 * BLOCKS) != 0
        )
        values, scales = quantize(values.to(tl.float32), 1)
        tl.store(x_out + token * HIDDEN + column, values, column < HIDDEN)
        tl.store(x_scale_out + token * tl.cdiv(HIDDEN, 128) + block, scales, block * 128 < HIDDEN)


@kernel()
def weighted_sum(
    parts: Value,
    ids: Value,
    weights: Value,
    bias: Value,
    out: Value,
    K: constexpr,
    ON_INPUT: constexpr,
    HIDDEN: constexpr,
    WIDTH: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Add up each token's rows in a fixed order, so that every run gives the same bits."""
    token = (tl.program_id(0) // tl.cdiv(HIDDEN, WIDTH)).to(tl.int64)
    column = tl.program_id(0) % tl.cdiv(HIDDEN, WIDTH) * WIDTH + tl.arange(0, WIDTH)
    wait_for_previous(OVERLAP)
    total = tl.zeros((WIDTH,), tl.float32)
    for place in tl.static_range(K):
        pair = token * K + place
        expert = tl.load(ids + pair)
        wanted = column < tl.where(expert >= 0, HIDDEN, 0)
        row = tl.load(parts + pair * HIDDEN + column, wanted, 0.0, eviction_policy="evict_first")
        values = row.to(tl.float32)
        if bias is not None:
            values += tl.load(bias + expert.to(tl.int64) * HIDDEN + column, wanted, 0.0)
        total += values * (1.0 if ON_INPUT else tl.load(weights + pair))
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
