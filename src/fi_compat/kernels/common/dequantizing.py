"""The microscaled formats' values and scales, on the device."""

import triton.language as tl

from fi_compat.kernels.common.language import Value, constexpr, device_function


@device_function
def decoded_scales(stored: Value, GROUP: constexpr) -> Value:
    """From bytes to fp32. A scale for 32 values is e8m0, and one for 16 is e4m3."""
    if GROUP == 32:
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
def tiny_pairs(words: Value, PLACE: constexpr) -> Value:
    """Of a word's eight FP4 values, numbers PLACE and PLACE + 4, as two bf16 in 32 bits.

    Their bits are only moved, so they read as the values / 2^126. One multiplication makes two
    shifted copies, of which the mask keeps one's magnitude and the other's sign.
    """
    SHIFT: constexpr = 4 * (PLACE % 2)
    nibbles = (words >> 8 if PLACE > 1 else words) & (0x000F000F << SHIFT)
    return nibbles * (0x1040 >> SHIFT) & -0x7E3F7E40  # 0x81C081C0


@device_function
def decoded_fp4(words: Value) -> Value:
    """[a, b, 2] words as [a, b, 16] fp32."""
    # A pair of bf16 times (2^126, 0), plus 0, is its upper one's value in fp32. Putting that factor
    # on the input instead would overflow where the input is large.
    widen: constexpr = (
        "{ .reg .b16 low, high; .reg .b32 lows; mov.b32 {low, high}, $2; mov.b32 lows, {low, low};"
        "fma.rn.bf16x2 $0, lows, $3, $4; fma.rn.bf16x2 $1, $2, $3, $4; }"
    )
    planes: Value = ()
    for place in tl.static_range(4):
        low, high = tl.inline_asm_elementwise(
            widen, "=&r,=r,r,r,r", [tiny_pairs(words, place), 0x7E800000, 0],
            (tl.int32, tl.int32), True, 1,
        )  # fmt: skip
        planes += (tl.join(low, high),)
    bits = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
    return tl.reshape(bits, (words.shape[0], words.shape[1], 16)).to(tl.float32, bitcast=True)
