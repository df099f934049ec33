"""The triton backend's first kernels, which take tokens to experts."""

from typing import Literal

import torch
import triton.language as tl
from torch import Tensor

from fi_compat.kernels.common import select_experts
from fi_compat.kernels.common.dequantizing import decoded_scales
from fi_compat.kernels.common.finalize import ID_BITS
from fi_compat.kernels.common.language import (
    FUSED,
    Value,
    constexpr,
    device_function,
    int64,
    kernel,
    let_next_start,
    quantize,
    scale_for,
    wait_for_previous,
)
from fi_compat.kernels.common.pointers import FP8, FP16, load_halves, typed
from fi_compat.kernels.common.select_experts import choose
from fi_compat.spec import LayerSpec
from fi_compat.tensors import Batch, ExpertTensors

InputForm = Literal["fp8 by block", "fp8 by token", "bf16 in planes", "bf16 for fragments"]
"""How the first GEMM takes its input."""
IdForm = Literal["plain", "local first", "with slots"]
"""A token's local ids are as chosen, or moved to its first places, or have each pair's place in its
queue above ID_BITS."""
_OF_INPUT = "x", "x_type", "x_scale", "x_scale_step", "x_scale_stride"


def route(spec: LayerSpec, tensors: ExpertTensors, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Launch the router alone. Returns weights and local ids."""
    shape, batch = (len(logits), spec.routing.top_k), Batch(logits, None, logits)
    weights = logits.new_empty(shape, dtype=torch.float32)
    ids = logits.new_empty(shape, dtype=torch.int32)
    route_and_stage[len(logits),](
        *select_experts.inputs(spec, tensors, batch),
        **select_experts.constants(spec, batch),
        ids=ids,
        weights=weights,
        **dict.fromkeys(("counts", "queues", "x_out", "x_scale_out")),
        **dict.fromkeys(("apart", "capacity", "helpers", *_OF_INPUT), 0),
        **dict.fromkeys(("HIDDEN", "GROUPS", "PLANES", "GROUP"), 0),
        INPUT_FORM=None,
        ID_FORM="plain",
        OVERLAP=False,
        num_warps=1,
        **FUSED,
    )
    return weights, ids


@kernel("apart")
def clear(
    counts: Value,
    apart: Value,
    LOCAL_WIDE: constexpr,
    EACH: constexpr,
    EACH_WIDE: constexpr,
    OVERLAP: constexpr,
) -> None:
    let_next_start(OVERLAP)
    counter = tl.arange(0, EACH_WIDE)[None, :]
    tl.store(counts + apart * tl.arange(0, LOCAL_WIDE)[:, None] + counter, 0, counter < EACH)


@kernel(*select_experts.PER_BATCH, *_OF_INPUT, "x_scale_out", "apart", "capacity", "helpers")
def route_and_stage(
    source: int64,
    source_type: Value,
    source_stride: int64,
    source_step: int64,
    given: int64,
    given_type: Value,
    given_stride: int64,
    given_step: int64,
    first_expert: Value,
    scale: Value,
    router_bias: Value,
    expert_map: Value,
    ids: Value,
    weights: Value,
    counts: Value,
    apart: Value,
    queues: Value,
    capacity: Value,
    helpers: Value,
    x: int64,
    x_type: Value,
    x_scale: int64,
    x_scale_step: Value,
    x_scale_stride: Value,
    x_out: Value,
    x_scale_out: Value,
    ROUTER: constexpr,
    LOCAL: constexpr,
    K: constexpr,
    K_WIDE: constexpr,
    ON_INPUT: constexpr,
    HIDDEN: constexpr,
    GROUPS: constexpr,
    PLANES: constexpr,
    GROUP: constexpr,
    INPUT_FORM: constexpr,
    ID_FORM: constexpr,
    OVERLAP: constexpr,
) -> None:
    """A token's first program routes it. Each of its helpers brings GROUPS groups into INPUT_FORM.

    Under one scale by token, a single helper has the whole of it.
    Each choice joins its expert's queue, in any order: a row's result does not depend on its place.
    """
    let_next_start(OVERLAP)
    token = (tl.program_id(0) // (1 + helpers)).to(tl.int64)
    role = tl.program_id(0) % (1 + helpers)
    if role == 0:
        chosen_from = source, source_type, source_stride, source_step
        given_weights = given, given_type, given_stride, given_step
        local, weight = choose(
            token, chosen_from, given_weights, first_expert, scale, router_bias, expert_map,
            ROUTER, LOCAL, K, K_WIDE, ON_INPUT,
        )  # fmt: skip
        place, here = tl.arange(0, K_WIDE), local >= 0
        pair = token * K + place
        if ID_FORM == "local first":
            so_far, in_all = tl.cumsum(here.to(tl.int32), 0), tl.sum(here.to(tl.int32), 0)
            pair = token * K + tl.where(here, so_far - 1, in_all + place - so_far)
        if ID_FORM != "with slots":
            tl.store(ids + pair, local, place < K)
        tl.store(weights + pair, weight, place < K)
        if counts is not None:
            wait_for_previous(OVERLAP)
            slot = tl.atomic_add(counts + apart * local, 1, here, sem="relaxed")
            tl.store(queues + local.to(tl.int64) * capacity + slot, pair.to(tl.int32), here)
            if ID_FORM == "with slots":
                tl.store(ids + pair, tl.where(here, slot << ID_BITS | local, -1), place < K)
    elif INPUT_FORM == "fp8 by token":
        _quantize_token(x, x_type, token, x_out, x_scale_out, HIDDEN, GROUPS * GROUP)
    elif INPUT_FORM is not None:
        group = (role - 1) * GROUPS + tl.arange(0, GROUPS)
        column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        at, inside = token * HIDDEN + column, column < HIDDEN
        if INPUT_FORM == "fp8 by block":
            values, scales = quantize(load_halves(x, x_type, at, inside, 0.0, 16), 1)
            tl.store(x_out + at, values, inside)
            of_token = x_scale_out + token * (HIDDEN // GROUP)
            tl.store(of_token + group, scales, group * GROUP < HIDDEN)
        else:
            if x_type <= FP16:
                floats = load_halves(x, x_type, at, inside, 0.0, 16)
            else:
                floats = _codes(x, x_type, token, group, HIDDEN, GROUP)
                if x_scale != 0:
                    at_scale = token * x_scale_stride + group * x_scale_step
                    floats *= _scales(x_scale, at_scale, group * GROUP < HIDDEN, GROUP)[:, None]
            if INPUT_FORM == "bf16 for fragments":
                _store_for_fragments(x_out, token, role - 1, floats, HIDDEN)
            else:
                _store_planes(x_out + token * HIDDEN, role - 1, floats, HIDDEN, PLANES)


@device_function
def _quantize_token(
    x: Value,
    x_type: Value,
    token: Value,
    x_out: Value,
    x_scale_out: Value,
    HIDDEN: constexpr,
    WIDTH: constexpr,
) -> None:
    """It is read twice, WIDTH values at a time. The second time it comes from the cache."""
    column, largest = tl.arange(0, WIDTH), 0.0
    for first in range(0, HIDDEN, WIDTH):
        at, inside = token * HIDDEN + first + column, first + column < HIDDEN
        largest = tl.maximum(largest, tl.max(tl.abs(load_halves(x, x_type, at, inside, 0.0, 16))))
    scale = scale_for(largest)
    tl.store(x_scale_out + token, scale)
    for first in range(0, HIDDEN, WIDTH):
        at, inside = token * HIDDEN + first + column, first + column < HIDDEN
        values = load_halves(x, x_type, at, inside, 0.0, 16) * (1 / scale)
        tl.store(x_out + at, values.to(tl.float8e4nv), inside)


@device_function
def _codes(
    x: Value, x_type: Value, token: Value, group: Value, HIDDEN: constexpr, GROUP: constexpr
) -> Value:
    """Load some groups of a token in FP8 or FP4, without their scales."""
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if GROUP == 128 or x_type == FP8:
        of_token = typed(x, tl.float8e4nv, 16) + token * HIDDEN
        values = tl.load(of_token + column, column < HIDDEN, 0.0).to(tl.float32)
    else:
        byte = group[:, None] * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, :]
        two = tl.load(typed(x, tl.uint8, 16) + token * (HIDDEN // 2) + byte, byte < HIDDEN // 2, 0)
        codes = tl.reshape(tl.join(two, two >> 4), column.shape).to(tl.int16)
        bits = (codes & 7) << 9 | (codes & 8) << 12  # As fp16, the value / 2^14.
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    return values


@device_function
def _scales(address: Value, at: Value, mask: Value, GROUP: constexpr) -> Value:
    if GROUP == 128:
        scales = tl.load(typed(address, tl.float32) + at, mask, 0.0)
    else:
        scales = decoded_scales(tl.load(typed(address, tl.uint8) + at, mask, 0), GROUP)
    return scales


@device_function
def _store_for_fragments(
    x_out: Value, token: Value, part: Value, values: Value, HIDDEN: constexpr
) -> None:
    """In the order of sm90/fp4/reading.cuh, with zeros up to a multiple of 128."""
    COUNT: constexpr = values.shape[0] * values.shape[1]
    PADDED: constexpr = (HIDDEN + 127) // 128 * 128
    split = tl.reshape(values.to(tl.bfloat16), (COUNT // 128, 4, 4, 2, 4))
    ordered = tl.reshape(tl.permute(split, (0, 2, 4, 1, 3)), (COUNT,))
    place = part * COUNT + tl.arange(0, COUNT)
    tl.store(x_out + token * PADDED + place, ordered, place < PADDED)


@device_function
def _store_planes(
    row: Value, part: Value, values: Value, HIDDEN: constexpr, PLANES: constexpr
) -> None:
    ENTRIES: constexpr = values.shape[0] * values.shape[1] // PLANES
    entry = (part * ENTRIES + tl.arange(0, ENTRIES))[:, None]
    at = row + entry + tl.arange(0, PLANES)[None, :] * (HIDDEN // PLANES)
    tl.store(at, tl.reshape(values.to(tl.bfloat16), at.shape), entry < HIDDEN // PLANES)
