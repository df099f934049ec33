"""The GEMMs for MXFP8, MXFP4 and NVFP4, which decode the weights in registers and multiply in bf16.

Activations are not quantised. Of four FP4 weights in 16 bits, each takes part in a product of its
own. So that those read contiguous input, a row of activations lies in
PLANES planes: value k is entry k // PLANES of plane k % PLANES. FP8 weights need one plane.
"""

import triton.language as tl

from fi_compat.kernels.common.activation import activated
from fi_compat.kernels.common.dequantizing import decoded_scales, scale_place, tiny_pairs
from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    device_function,
    gate_and_up_rows,
    kernel,
    let_next_start,
    load_where,
    wait_for_previous,
)

# FP4 weights are decoded as their value / 2^126. Their scale makes up for most of that, which
# leaves room for scales below 2^16.
_IN_THE_SCALE, _IN_THE_SUM = tl.constexpr(2.0**112), tl.constexpr(2.0**14)


@device_function
def _add_plane(total: Value, words: Value, scales: Value, x: Value, PLACE: constexpr) -> Value:
    if words.dtype == tl.int32:
        # Left to the compiler, taking the two apart and packing them again costs two instructions.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [tiny_pairs(words, PLACE)],
            (tl.bfloat16, tl.bfloat16), True, 1,
        )  # fmt: skip
        values = tl.reshape(tl.join(low, high), scales.shape)
        values *= (scales * _IN_THE_SCALE).to(tl.bfloat16)
    else:  # Straight to bf16 is a far slower instruction.
        values = (words.to(tl.float32) * scales).to(tl.bfloat16)
    return tl.dot(values, tl.trans(x), total)


@device_function
def _load_step(
    w: Value,
    w_scale: Value,
    row: Value,
    step: Value,
    DEPTH: constexpr,
    STEP: constexpr,
    PLANES: constexpr,
    GROUP: constexpr,
    SWIZZLED: constexpr,
) -> Value:
    """Return each row's words for STEP entries of every plane, and a scale for each entry."""
    PER_WORD: constexpr = 8 if PLANES > 1 else 1
    WORDS: constexpr = STEP * PLANES // PER_WORD
    SHARING: constexpr = GROUP // PLANES
    RAGGED: constexpr = DEPTH % (STEP * PLANES) != 0
    word = step * WORDS + tl.arange(0, WORDS)[None, :]
    group = step * (STEP // SHARING) + tl.arange(0, STEP // SHARING)[None, :]
    at_word = w + row[:, None] * (DEPTH // PER_WORD) + word
    words = load_where(at_word, word < DEPTH // PER_WORD, RAGGED)
    at = w_scale + scale_place(row[:, None], group, DEPTH // GROUP, SWIZZLED)
    scales = decoded_scales(load_where(at, group < DEPTH // GROUP, RAGGED), GROUP)
    spread = tl.broadcast_to(scales[:, :, None], (row.shape[0], STEP // SHARING, SHARING))
    return words, tl.reshape(spread, (row.shape[0], STEP))


@kernel()
def gemm_microscaled(
    x: Value,
    w: Value,
    w_scale: Value,
    gate_factor: Value,
    up_factor: Value,
    bias: Value,
    alpha: Value,
    beta: Value,
    limit: Value,
    up_limit: Value,
    weights: Value,
    tile_experts: Value,
    tile_pairs: Value,
    out: Value,
    ACTIVATION: constexpr,
    PAIRS_PER_ROW: constexpr,
    ON_INPUT: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PLANES: constexpr,
    GROUP: constexpr,
    UP_FIRST: constexpr,
    INTERLEAVED: constexpr,
    SHUFFLE: constexpr,
    ROWS: constexpr,
    WIDTH: constexpr,
    STEP: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute WIDTH values of ROWS pairs. The second GEMM is the one whose ACTIVATION is empty."""
    GATED: constexpr = ACTIVATION != "" and ACTIVATION != "ReLU2"
    HEIGHT: constexpr = 2 * COLUMNS if GATED else COLUMNS
    ACROSS: constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    ENTRIES: constexpr = DEPTH // PLANES
    tile, part = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)
    expert = tl.load(tile_experts + tile).to(tl.int64)
    if expert < 0:
        return
    pair = tl.load(tile_pairs + tile * ROWS + tl.arange(0, ROWS))
    real = pair >= 0
    x += (tl.maximum(pair, 0) // PAIRS_PER_ROW).to(tl.int64)[:, None] * DEPTH

    column = part * WIDTH + tl.arange(0, WIDTH)
    row = column if COLUMNS % WIDTH == 0 else tl.minimum(column, COLUMNS - 1)
    gate_row, up_row = gate_and_up_rows(row, COLUMNS, GATED, UP_FIRST, INTERLEAVED, SHUFFLE)
    w += expert * (HEIGHT * DEPTH // (8 if PLANES > 1 else 1))
    w_scale += expert * (HEIGHT * (DEPTH // GROUP))

    gate = tl.zeros((WIDTH, ROWS), tl.float32)
    up = tl.zeros_like(gate)
    for step in range((ENTRIES + STEP - 1) // STEP):
        gate_words, gate_scales = _load_step(
            w, w_scale, gate_row, step, DEPTH, STEP, PLANES, GROUP, SHUFFLE > 0
        )
        if GATED:
            up_words, up_scales = _load_step(
                w, w_scale, up_row, step, DEPTH, STEP, PLANES, GROUP, SHUFFLE > 0
            )
        entry = step * STEP + tl.arange(0, STEP)[None, :]
        wanted = real[:, None] & (entry < ENTRIES) if ENTRIES % STEP != 0 else real[:, None]
        for plane in tl.static_range(PLANES):
            values = tl.load(x + plane * ENTRIES + entry, wanted, 0.0)
            gate = _add_plane(gate, gate_words, gate_scales, values, plane)
            if GATED:
                up = _add_plane(up, up_words, up_scales, values, plane)

    for_gate = tl.full((1, ROWS), _IN_THE_SUM if PLANES > 1 else 1.0, tl.float32)
    if ON_INPUT:
        for_gate *= tl.load(weights + pair, real, 0.0)[None, :]
    for_up = for_gate
    if gate_factor is not None:
        for_gate *= tl.load(gate_factor + expert)
        if GATED:
            for_up *= tl.load(up_factor + expert)
    result, place = gate * for_gate, column
    if ACTIVATION != "":
        result = activated(
            result, up * for_up, expert, row[:, None], bias, alpha, beta, limit, up_limit,
            COLUMNS, ACTIVATION,
        )  # fmt: skip
        place = column % PLANES * (COLUMNS // PLANES) + column // PLANES
    at = out + pair.to(tl.int64)[None, :] * COLUMNS + place[:, None]
    tl.store(at, result.to(tl.bfloat16), real[None, :] & (column < COLUMNS)[:, None])
