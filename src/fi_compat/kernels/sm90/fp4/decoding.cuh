// Turns four-bit weights and their scales into bf16, exactly, as in dequantizing.py.
#pragma once

#include "instructions.cuh"

// A weight is decoded as its value / 2^126. Its scale makes up for most of that, which leaves room
// for scales below 2^16, and the sum is multiplied by the rest.
constexpr Word IN_THE_SCALE = 0x77807780;  // 2^112, twice.
constexpr float IN_THE_SUM = 1 << 14;

// The scales of the first and the last 16 of a thread's 32 weights. Each is there twice.
struct TwoScales {
  Word of_half[2];

  DEVICE static TwoScales at(const Byte* stored) {
    if (GROUP == 32) {
      const Word scale = multiply_two_bf16(*stored * 0x00800080, IN_THE_SCALE);
      return {scale, scale};
    }
    float first, second;
    asm("{ .reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2;"
        "mov.b32 {low, high}, both; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(first), "=f"(second) : "h"(*reinterpret_cast<const unsigned short*>(stored)));
    const Word both = multiply_two_bf16(two_bf16(first, second), IN_THE_SCALE);
    return {__byte_perm(both, 0, 0x1010), __byte_perm(both, 0, 0x3232)};
  }
};

// Of a word's eight weights, numbers `place` and `place` + 4. One multiplication makes two shifted
// copies of their bits, of which the mask keeps one's magnitude and the other's sign.
DEVICE Word decoded_pair(Word word, int place, Word scale) {
  const int shift = 4 * (place % 2);
  const Word nibbles = (place > 1 ? word >> 8 : word) & 0x000F000F << shift;
  return multiply_two_bf16(nibbles * (0x1040 >> shift) & 0x81C081C0, scale);
}
