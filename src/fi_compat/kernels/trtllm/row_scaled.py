"""`row_scaled.quantized`, as a part of the staging kernel."""

import triton.language as tl

from fi_compat.kernels.common.language import Value, constexpr, device_function
from fi_compat.numerics import fp8, microscaling

_LARGEST = tl.constexpr(fp8.LARGEST)
_SMALLEST = tl.constexpr(fp8.SMALLEST_MAGNITUDE)
_FP4_LARGEST = tl.constexpr(microscaling.FP4_LARGEST)
_E8M0_NAN = tl.constexpr(microscaling.E8M0_NAN)


@device_function
def write_part(
    source: Value,
    stride: Value,
    weight: Value,
    global_scale: Value,
    x_out: Value,
    scale_out: Value,
    row: Value,
    part: Value,
    SCALED_BY: constexpr,
    HIDDEN: constexpr,
    WIDTH: constexpr,
    PART: constexpr,
) -> None:
    """Quantise PART columns of one token, which has HIDDEN values and then zeros up to WIDTH.

    SCALED_BY values share a scale, or with 0 the whole token. The scale's type selects the codec.
    """
    GROUP: constexpr = SCALED_BY if SCALED_BY else 16
    group = part * (PART // GROUP) + tl.arange(0, PART // GROUP)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(source + column * stride, column < HIDDEN, 0.0).to(tl.float32) * weight

    if SCALED_BY == 0:
        scale = _token_scale(source, stride, weight, HIDDEN, PART)
        tl.store(scale_out + row, scale, part == 0)
        tl.store(x_out + row * WIDTH + column, (values / scale).to(tl.float8e4nv), column < WIDTH)
    else:
        # The sum is zero, or NaN where the group holds NaN or Inf.
        largest = tl.max(tl.abs(values), 1) + tl.sum(values * 0.0, 1)
        if scale_out.dtype.element_ty == tl.uint8:
            scales, stored = _mxfp8(values, largest)
            tl.store(x_out + row * WIDTH + column, stored, column < WIDTH)
        else:
            scales, stored = _nvfp4(values, largest, tl.load(global_scale))
            pair = group[:, None] * 8 + tl.arange(0, 8)[None, :]
            tl.store(x_out + row * (WIDTH // 2) + pair, stored, pair < WIDTH // 2)
        tl.store(scale_out + row * (WIDTH // GROUP) + group, scales, group < WIDTH // GROUP)


@device_function
def _token_scale(
    source: Value, stride: Value, weight: Value, HIDDEN: constexpr, PART: constexpr
) -> Value:
    sizes = tl.zeros((PART,), tl.float32)
    for start in range(0, HIDDEN, PART):
        column = start + tl.arange(0, PART)
        values = tl.load(source + column * stride, column < HIDDEN, 0.0).to(tl.float32)
        sizes = tl.maximum(sizes, tl.abs(values * weight))
    return tl.maximum(tl.max(sizes, 0), _SMALLEST) / _LARGEST


@device_function
def _mxfp8(values: Value, largest: Value) -> Value:
    bits = tl.div_rn(largest, _LARGEST).to(tl.int32, bitcast=True)
    exponents = tl.where(largest == largest, (bits + 0x7FFFFF) >> 23, _E8M0_NAN)
    inverses = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    return exponents.to(tl.uint8), (values * inverses[:, None]).to(tl.float8e4nv)


@device_function
def _nvfp4(values: Value, largest: Value, global_scale: Value) -> Value:
    wanted = tl.div_rn(tl.div_rn(largest, _FP4_LARGEST), global_scale)
    wanted = tl.where(wanted > _LARGEST, _LARGEST, wanted)
    # Adding a large power of two rounds to e4m3's three bits. Converting there and back would be
    # plainer, but ptxas 12.8 can miscompile that.
    exponents = tl.maximum(wanted, 0.015625).to(tl.int32, bitcast=True) & 0x7F800000
    large = (exponents + (20 << 23)).to(tl.float32, bitcast=True)
    scales = (wanted + large) - large

    steps = (scales * global_scale)[:, None]
    size = tl.where(steps > 0, tl.div_rn(tl.abs(values), steps), 0.0)
    # Count the midpoints between 0, 0.5, 1, 1.5, 2, 3, 4 and 6 that lie below. Ties go to even.
    codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    codes = codes + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    codes |= tl.where((values < 0) & (steps > 0), 8, 0)
    even, odd = tl.split(tl.reshape(codes, (values.shape[0], 8, 2)))
    return scales.to(tl.float8e4nv), (even | odd << 4).to(tl.uint8)
