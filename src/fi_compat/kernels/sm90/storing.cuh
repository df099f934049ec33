// What ends each GEMM. Four lanes share a row. Thanks to the order in which `WeightMap` loads,
// each lane has 16 neighbouring bytes of it at a time, and stores them straight from its registers.
// Storing through TMA is no faster.
#pragma once

#include "state.cuh"
#include "tensor_cores.cuh"

// As in language.py, which explains it.
DEVICE float quick_swiglu(float gate, float up) {
  const float size = fabsf(gate), e = quick_exp2(size * -1.442695f);
  const float cubic = fmaf(fmaf(fmaf(e, 0.221837f, -0.665511f), e, 0.942808f), e, -0.998267f);
  return up * fmaf(size * e, cubic, fmaxf(gate, 0));
}

// SwiGLU, and then requantisation as in `quantize` in language.py.
DEVICE void store_activated(Sums& gate, Sums& up, const Item& item, int upper_row,
                            const Arguments& arguments) {
  UNROLLED for (int which = 0; which < 2; which++) {
    const int in_item = upper_row + 8 * which;
    const float weight = ON_INPUT ? arguments.pair_weights[item.pairs[in_item]] : 1;
    float values[32], largest = FP8_SMALLEST;
    UNROLLED for (int column = 0; column < 32; column++) {
      const int place = GateUpMap::place_of(column);
      values[column] = quick_swiglu(gate.at(which, place) * weight, up.at(which, place) * weight);
      largest = fmaxf(largest, fabsf(values[column]));
    }
    largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, 2));
    const float scale = largest * float(1 / FP8_LARGEST), inverse = reciprocal(scale);

    const bool is_real = in_item < item.rows;
    const Long row = item.first_row + in_item;
    float* of_part = arguments.h_scale + item.first_part * arguments.rows;
    if (is_real && lane() % 4 == 0) of_part[row] = scale;
    Byte* to = arguments.h + row * INNER + item.first_part * 128 + lane() % 4 * 16;
    UNROLLED for (int run = 0; run < 2; run++) {
      Word words[4];
      UNROLLED for (int n = 0; n < 4; n++) {
        const float* at = values + 16 * run + 4 * n;
        words[n] = four_fp8(at[0] * inverse, at[1] * inverse, at[2] * inverse, at[3] * inverse);
      }
      if (is_real) store_16_bytes(to + 64 * run, words, evict_normally());
    }
  }
}

// The rows are to stay in L2, as finalize.py describes. Adding them into the output with atomics
// would save that kernel, but results would differ from run to run in their last bits. They are
// bf16, because emulated int8 rows raise a trained model's KL divergence by about an eighth.
DEVICE void store_results(Sums& sums, const Item& item, int upper_row, int block,
                          const Arguments& arguments) {
  UNROLLED for (int which = 0; which < 2; which++) {
    if (upper_row + 8 * which >= item.rows) continue;
    const Long row = item.first_row + upper_row + 8 * which;
    Byte* to = arguments.results + 2 * (row * HIDDEN + block * 128) + lane() % 4 * 16;
    UNROLLED for (int run = 0; run < 4; run++) {
      Word words[4];
      UNROLLED for (int n = 0; n < 4; n++) {
        const int place = DownMap::place_of(8 * run + 2 * n);
        words[n] = two_bf16(sums.at(which, place), sums.at(which, place + 1));
      }
      store_16_bytes(to + 64 * run, words, evict_last());
    }
  }
}
