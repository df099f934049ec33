"""Both GEMMs for long batches of block FP8 on Hopper, in Gluon. The same bits as `grouped`.

`grouped` is bound by L2, since its 64-row tiles reread the weights. Here an *item* of work is 128
pairs by two blocks of weight rows. Each multiprocessor runs one program of three warp groups. One
only loads, into a ring of stages. The others multiply 64 pairs each, and drift out of step, so that
one applies its scales while the other has the tensor cores.

Items are claimed from a counter. Dealt out in advance, the items that share weights would drift
apart in time, and each would read them from memory. Their order is by bands of BAND tiles, and
within a band by blocks of weights, so that the items under way share both rows and weights.
"""

from collections.abc import Callable

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fi_compat.backends.triton.language import (
    Function,
    Kernel,
    Value,
    constexpr,
    let_next_start,
    quantize,
    quick_swiglu,
    wait_for_previous,
)

# A multiprocessor's 65,536 registers, over three groups of 128 threads: 232 + 232 + 40.
LAUNCH = {"num_warps": 4, "maxnreg": 168}

_STAGES = gl.constexpr(4)
_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 8))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_BYTES = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_HALVES = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
# Gluon has renamed these between Triton releases.
_group_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_copy_block = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_gather = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


def kernel(*per_batch: str) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(gluon.jit(function, do_not_specialize=per_batch))


def device_function(function: Function) -> Function:
    compiled: Function = gluon.jit(function)
    return compiled


def blocks_of(weights: Tensor) -> object:
    """Describe [experts, rows, depth] to the copy engine."""
    return TensorDescriptor.from_tensor(weights.flatten(0, 1), [128, 128], _OPERAND.value)


@kernel("x_scale", "x_scale_step", "x_scale_stride")
def gemm(
    x: Value,
    x_scale: Value,
    x_scale_step: Value,
    x_scale_stride: Value,
    w: Value,
    w_scale: Value,
    tile_experts: Value,
    tile_pairs: Value,
    progress: Value,
    out: Value,
    out_scale: Value,
    pair_weights: Value,
    PAIRS_PER_ROW: constexpr,
    STEPS: constexpr,
    BLOCKS: constexpr,
    GATED: constexpr,
    UP_FIRST: constexpr,
    ON_INPUT: constexpr,
    BAND: constexpr,
    OVERLAP: constexpr,
) -> None:
    """An expert is BLOCKS x STEPS blocks. GATED adds SwiGLU and requantisation, as `gate_up` does.

    `progress` is what `list_tiles` wrote: the number of tiles, then a counter for each GEMM.
    """
    rows = gl.allocate_shared_memory(gl.float8e4nv, (2 * _STAGES, 64, 128), _OPERAND)
    blocks = gl.allocate_shared_memory(gl.float8e4nv, (2 * _STAGES, 128, 128), _OPERAND)
    scales = gl.allocate_shared_memory(gl.float32, (2 * _STAGES, 128), _VECTOR)
    notes = gl.allocate_shared_memory(gl.int32, (_STAGES, 1), _VECTOR)
    full = gl.allocate_shared_memory(gl.int64, (_STAGES, 1), mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, (_STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(full.index(stage), 1 + 128)  # The copy engine, and each thread that gathers.
        mbarrier.init(empty.index(stage), 2)
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)

    ring = rows, blocks, scales, notes, full, empty
    work = tile_experts, tile_pairs, progress
    inputs = x, x_scale, x_scale_step, x_scale_stride, w, w_scale
    results = tile_pairs, out, out_scale, pair_weights
    gl.warp_specialize(
        [
            (_multiply, (ring, results, 0, STEPS, BLOCKS, GATED, UP_FIRST, ON_INPUT)),
            (_multiply, (ring, results, 1, STEPS, BLOCKS, GATED, UP_FIRST, ON_INPUT)),
            (_load, (ring, work, inputs, PAIRS_PER_ROW, STEPS, BLOCKS, GATED, BAND)),
        ],
        [4, 4],
        [232, 40],
    )


@device_function
def _pairs(tile_pairs: Value, half: Value, LAYOUT: constexpr) -> Value:
    return gl.load(tile_pairs + half * 64 + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)))


@device_function
def _await(barriers: Value, turn: Value, FIRST_LAP_IS_FREE: constexpr) -> Value:
    """Wait for the stage that serves this turn of the ring, and return its number."""
    stage = turn % _STAGES
    mbarrier.wait(barriers.index(stage), (turn // _STAGES + FIRST_LAP_IS_FREE) % 2)
    return stage


@device_function
def _load(
    ring: Value,
    work: Value,
    inputs: Value,
    PAIRS_PER_ROW: constexpr,
    STEPS: constexpr,
    BLOCKS: constexpr,
    GATED: constexpr,
    BAND: constexpr,
) -> None:
    """Each stage's note is 2 x item, plus 1 if the tile has a second half. -1 ends the work."""
    rows, blocks, scales, notes, full, empty = ring
    tile_experts, tile_pairs, progress = work
    x, x_scale, x_scale_step, x_scale_stride, w, w_scale = inputs
    ACROSS: constexpr = (BLOCKS + 1) // 2
    depth = gl.arange(0, 128, gl.SliceLayout(0, _BYTES))[None, :]
    thread = gl.arange(0, 128, _BY_THREAD)
    tiles, claim, turn = gl.load(progress), gl.program_id(0), 0
    while claim < tiles * ACROSS:
        first_tile = claim // (BAND * ACROSS) * BAND
        height = 1 if BAND == 1 else gl.minimum(tiles - first_tile, BAND)
        in_band = claim - first_tile * ACROSS
        tile, part = first_tile + in_band % height, in_band // height
        # The same block of the gate and of the up half, or two neighbours.
        one = part if GATED else 2 * part
        other = part + ACROSS if GATED else gl.minimum(one + 1, BLOCKS - 1)
        first_block = gl.load(tile_experts + tile) * BLOCKS
        one, other = first_block + one, first_block + other
        has_second_half = gl.load(tile_pairs + tile * 128 + 64) >= 0
        note = 2 * (tile * ACROSS + part) + has_second_half.to(gl.int32)
        pair = gl.load(tile_pairs + tile * 128 + thread)
        of_rows = x_scale + pair // PAIRS_PER_ROW * x_scale_stride
        of_blocks = w_scale + gl.where(thread < 64, one, other) * STEPS
        upper = _pairs(tile_pairs, 2 * tile, _BYTES)[:, None]
        lower = _pairs(tile_pairs, 2 * tile + 1, _BYTES)[:, None]
        for step in range(STEPS):
            stage = _await(empty, turn + step, 1)
            notes.index(stage).store(gl.full((1,), note, gl.int32, _BY_THREAD))
            ready, k, slot = full.index(stage), step * 128, 2 * stage
            mbarrier.expect(ready, 2 * 128 * 128)
            _copy_block(w, [one * 128, k], ready, blocks.index(slot))
            _copy_block(w, [other * 128, k], ready, blocks.index(slot + 1))
            at = (upper // PAIRS_PER_ROW).to(gl.int64) * (STEPS * 128) + depth
            _gather(rows.index(slot), x + k + at, upper >= 0)
            at = (lower // PAIRS_PER_ROW).to(gl.int64) * (STEPS * 128) + depth
            _gather(rows.index(slot + 1), x + k + at, lower >= 0)
            _gather(scales.index(slot), of_rows + step * x_scale_step, pair >= 0)
            _gather(scales.index(slot + 1), of_blocks + step)
            async_copy.mbarrier_arrive(ready, increment_count=False)
        turn += STEPS
        claim = gl.num_programs(0) + gl.atomic_add(progress + (1 if GATED else 2), 1, sem="relaxed")

    stage = _await(empty, turn, 1)
    notes.index(stage).store(gl.full((1,), -1, gl.int32, _BY_THREAD))
    _group_barrier()
    mbarrier.arrive(full.index(stage), count=1 + 128)


@device_function
def _next_note(notes: Value, full: Value, turn: Value) -> Value:
    return gl.max(notes.index(_await(full, turn, 0)).load(_BY_THREAD), 0)


@device_function
def _release(empty: Value, stage: Value) -> None:
    _group_barrier()  # One thread arrives for the whole group.
    mbarrier.arrive(empty.index(stage))


@device_function
def _product(rows: Value, block: Value, registers: Value) -> Value:
    return hopper.warpgroup_mma(
        rows, block.permute((1, 0)), registers, use_acc=False, is_async=True
    )


@device_function
def _multiply(
    ring: Value,
    results: Value,
    HALF: constexpr,
    STEPS: constexpr,
    BLOCKS: constexpr,
    GATED: constexpr,
    UP_FIRST: constexpr,
    ON_INPUT: constexpr,
) -> None:
    rows, blocks, scales, notes, full, empty = ring
    BY_ROW: constexpr = gl.SliceLayout(1, _PRODUCT)
    ACROSS: constexpr = (BLOCKS + 1) // 2
    turn = 0
    note = _next_note(notes, full, 0 * gl.program_id(0))
    while note >= 0:
        half, part = note // 2 // ACROSS * 2 + HALF, note // 2 % ACROSS
        if note % 2 < HALF:
            for step in range(STEPS):
                _release(empty, _await(full, turn + step, 0))
        else:
            left = gl.zeros((64, 128), gl.float32, _PRODUCT)
            right, product = left, left
            for step in range(STEPS):
                stage = _await(full, turn + step, 0)
                hopper.fence_async_shared()
                slot = 2 * stage
                pending = _product(rows.index(slot + HALF), blocks.index(slot), product)
                of_rows = scales.index(slot).slice(64 * HALF, 64).load(BY_ROW)
                for_left = of_rows * scales.index(slot + 1).slice(0, 64).load(BY_ROW)
                for_right = of_rows * scales.index(slot + 1).slice(64, 64).load(BY_ROW)
                product = hopper.warpgroup_mma_wait(0, (pending,))
                # The empty instruction keeps this sum here. Any later, and registers would spill.
                left += product * for_left[:, None]
                left = gl.inline_asm_elementwise("", "=f,0", [left], gl.float32, False, 1)
                pending = _product(rows.index(slot + HALF), blocks.index(slot + 1), product)
                product = hopper.warpgroup_mma_wait(0, (pending,))
                _release(empty, stage)
                right += product * for_right[:, None]
            if GATED:
                gate = right if UP_FIRST else left
                up = left if UP_FIRST else right
                _activate(gate, up, results, half, part, ACROSS, ON_INPUT)
            else:
                _deliver(left, right, results, half, part, BLOCKS)
        turn += STEPS
        note = _next_note(notes, full, turn)


@device_function
def _activate(
    gate: Value,
    up: Value,
    results: Value,
    half: Value,
    part: Value,
    ACROSS: constexpr,
    ON_INPUT: constexpr,
) -> None:
    tile_pairs, out, out_scale, pair_weights = results
    pair, target = _pairs(tile_pairs, half, _PRODUCT), _pairs(tile_pairs, half, _BYTES)
    if ON_INPUT:
        weight = gl.load(pair_weights + pair, pair >= 0, 0.0)[:, None]
        gate *= weight
        up *= weight
    values, scales = quantize(quick_swiglu(gate, up), 1)
    gl.store(out_scale + pair * ACROSS + part, scales, pair >= 0)
    _store(values, out + part * 128, target, ACROSS * 128, _BYTES, "")


@device_function
def _deliver(
    left: Value, right: Value, results: Value, half: Value, part: Value, BLOCKS: constexpr
) -> None:
    """The rows are to stay in L2, as `summing` describes."""
    target, out = _pairs(results[0], half, _HALVES), results[1] + part * 256
    _store(left.to(gl.bfloat16), out, target, BLOCKS * 128, _HALVES, "evict_last")
    if 2 * part + 1 < BLOCKS:
        _store(right.to(gl.bfloat16), out + 128, target, BLOCKS * 128, _HALVES, "evict_last")


@device_function
def _store(
    values: Value, out: Value, pair: Value, STRIDE: constexpr, LAYOUT: constexpr, POLICY: constexpr
) -> None:
    column = gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    at = out + pair.to(gl.int64)[:, None] * STRIDE + column
    gl.store(at, gl.convert_layout(values, LAYOUT), (pair >= 0)[:, None], eviction_policy=POLICY)
