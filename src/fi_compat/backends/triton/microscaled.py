"""The GEMMs for MXFP8, MXFP4 and NVFP4, which decode the weights in registers and multiply in bf16.

Activations are not quantised. Of four FP4 weights in 16 bits, each takes part in a product of its
own. So that those read contiguous input, a row of activations lies in
PLANES planes: value k is entry k // PLANES of plane k % PLANES. FP8 weights need one plane.
"""

import triton.language as tl

from fi_compat.backends.triton.activation import activated
from fi_compat.backends.triton.language import (
    Value,
    constexpr,
    device_function,
    gate_and_up_rows,
    kernel,
    let_next_start,
    load_where,
    wait_for_previous,
)

# Moved into a bf16 as they are, an FP4 value's bits read as the value / 2^126. Its scale, or in a
# matrix-vector product the input, makes up for most of that, and the sum for the rest.
_IN_THE_SCALE, _IN_THE_INPUT = tl.constexpr(2.0**112), tl.constexpr(2.0**96)
_AFTER_THE_SCALE, _AFTER_THE_INPUT = tl.constexpr(2.0**14), tl.constexpr(2.0**30)


@device_function
def decoded_scales(stored: Value, E8M0: constexpr) -> Value:
    """From bytes to fp32."""
    if E8M0:
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    return scales


@device_function
def scale_place(row: Value, group: Value, GROUPS: constexpr, SWIZZLED: constexpr) -> Value:
    """The device's half of `layouts.swizzle`."""
    if SWIZZLED:
        tile = row // 128 * (GROUPS // 4) + group // 4
        place = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
    else:
        place = row * GROUPS + group
    return place


@device_function
def _nibbles(words: Value, PLACE: constexpr) -> Value:
    """Decode one plane's two weights of each word, both at once."""
    size = words << (6 - 4 * PLACE) if PLACE < 2 else words >> (4 * PLACE - 6)
    both = (size & 0x01C001C0) | (words << (12 - 4 * PLACE) & -0x7FFF8000)
    halves = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16))
    return tl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(tl.bfloat16, bitcast=True)


@device_function
def _plane_of(total: Value, words: Value, scales: Value, x: Value, PLACE: constexpr) -> Value:
    """Add one plane's products. For a single row of `x` they are yet to be summed along the row."""
    IS_FP4: constexpr = words.dtype == tl.int32
    if x.shape[0] == 1:
        values = _nibbles(words, PLACE) if IS_FP4 else words
        total += values.to(tl.float32) * (x.to(tl.float32) * (_IN_THE_INPUT if IS_FP4 else 1.0))
    elif IS_FP4:
        factors = (scales * _IN_THE_SCALE).to(tl.bfloat16)
        total = tl.dot(_nibbles(words, PLACE) * factors, tl.trans(x), total)
    else:  # Straight to bf16 is a far slower instruction.
        total = tl.dot((words.to(tl.float32) * scales).to(tl.bfloat16), tl.trans(x), total)
    return total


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
    scales = decoded_scales(load_where(at, group < DEPTH // GROUP, RAGGED), GROUP == 32)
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
    """Compute WIDTH values of ROWS pairs. The second GEMM is the one whose ACTIVATION is empty.

    With one row a tile is a pair, and the product is one of a matrix and a vector.
    """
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
    pair = tile * ROWS + tl.arange(0, ROWS)
    if ROWS > 1:
        pair = tl.load(tile_pairs + pair)
    real = pair >= 0
    x += (tl.maximum(pair, 0) // PAIRS_PER_ROW).to(tl.int64)[:, None] * DEPTH

    column = part * WIDTH + tl.arange(0, WIDTH)
    row = column if COLUMNS % WIDTH == 0 else tl.minimum(column, COLUMNS - 1)
    gate_row, up_row = gate_and_up_rows(row, COLUMNS, GATED, UP_FIRST, INTERLEAVED, SHUFFLE)
    w += expert * (HEIGHT * DEPTH // (8 if PLANES > 1 else 1))
    w_scale += expert * (HEIGHT * (DEPTH // GROUP))

    gate = tl.zeros((WIDTH, ROWS if ROWS > 1 else STEP), tl.float32)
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
        gate_part = gate if ROWS > 1 else tl.zeros_like(gate)
        up_part = up if ROWS > 1 else tl.zeros_like(up)
        for plane in tl.static_range(PLANES):
            values = tl.load(x + plane * ENTRIES + entry, wanted, 0.0)
            gate_part = _plane_of(gate_part, gate_words, gate_scales, values, plane)
            if GATED:
                up_part = _plane_of(up_part, up_words, up_scales, values, plane)
        gate = gate_part if ROWS > 1 else gate + gate_part * gate_scales
        if GATED:
            up = up_part if ROWS > 1 else up + up_part * up_scales

    if ROWS == 1:
        gate, up = tl.sum(gate, 1, keep_dims=True), tl.sum(up, 1, keep_dims=True)
    for_gate = tl.full((1, ROWS), 1.0, tl.float32)
    if PLANES > 1:
        for_gate *= _AFTER_THE_SCALE if ROWS > 1 else _AFTER_THE_INPUT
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


@kernel("x_scale_step", "x_scale_stride")
def into_planes(
    x: Value,
    x_scale: Value,
    x_scale_step: Value,
    x_scale_stride: Value,
    out: Value,
    counts: Value,
    LOCAL_WIDE: constexpr,
    HIDDEN: constexpr,
    PLANES: constexpr,
    GROUP: constexpr,
    WIDTH: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Write WIDTH values of one token in bf16, whatever they come as. Also does `clear`'s work."""
    ACROSS: constexpr = (HIDDEN + WIDTH - 1) // WIDTH
    let_next_start(OVERLAP)
    if counts is not None:  # noqa: SIM102
        if tl.program_id(0) == 0:
            tl.store(counts + tl.arange(0, LOCAL_WIDE), 0)
    token = (tl.program_id(0) // ACROSS).to(tl.int64)
    k = tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)
    if x.dtype.element_ty == tl.uint8:
        codes = tl.load(x + token * (HIDDEN // 2) + k // 2, k < HIDDEN, 0).to(tl.int32) >> k % 2 * 4
        bits = (codes & 7) << 9 | (codes & 8) << 12  # As fp16, the value / 2^14.
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        values = tl.load(x + token * HIDDEN + k, k < HIDDEN, 0.0).to(tl.float32)
    if x_scale is not None:
        at = x_scale + token * x_scale_stride + k // GROUP * x_scale_step
        values *= decoded_scales(tl.load(at, k < HIDDEN, 0), GROUP == 32)
    place = k % PLANES * (HIDDEN // PLANES) + k // PLANES
    tl.store(out + token * HIDDEN + place, values.to(tl.bfloat16), k < HIDDEN)
    if counts is None:  # It then runs beside the router, and the next kernel waits for both.
        wait_for_previous(OVERLAP)
