// What ends each GEMM. Four lanes share a row. Thanks to the order in which `WeightMap` loads,
// each lane has 16 neighbouring bytes of it at a time, and stores them straight from its registers.
// Storing through TMA is no faster.
#pragma once

#include "fp8/tensor_cores.cuh"
#include "state.cuh"

// Does a lane's run of columns, from this one on, lie inside the matrix?
template <Kind KIND>
DEVICE bool is_inside(int column) {
  return columns_of(KIND) % 128 == 0 || column < columns_of(KIND);
}

// The activation, and then requantisation as in `quantize` in language.py.
DEVICE void store_activated(Sums& gate, Sums& up, const Terms terms, const Item& item,
                            int upper_row, int block, const Arguments& arguments) {
  UNROLLED for (int which = 0; which < 2; which++) {
    float values[32], largest = FP8_SMALLEST;
    UNROLLED for (int column = 0; column < 32; column++) {
      const int place = GateUpMap::place_of(column);
      values[column] = ACTIVATION(gate.at(which, place), up.at(which, place), terms);
      largest = fmaxf(largest, fabsf(values[column]));
    }
    largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, 2));
    const float scale = largest * float(1 / FP8_LARGEST), inverse = reciprocal(scale);

    const bool is_real = upper_row + 8 * which < item.rows;
    const Long row = item.first_row + upper_row + 8 * which;
    if (is_real && lane() % 4 == 0) arguments.h_scale[block * arguments.rows + row] = scale;
    const int first = block * 128 + lane() % 4 * 16;
    Byte* to = arguments.h + row * INNER + first;
    UNROLLED for (int run = 0; run < 2; run++) {
      Word words[4];
      UNROLLED for (int n = 0; n < 4; n++) {
        const float* at = values + 16 * run + 4 * n;
        words[n] = four_fp8(at[0] * inverse, at[1] * inverse, at[2] * inverse, at[3] * inverse);
      }
      if (is_real && is_inside<GATE_UP>(first + 64 * run)) {
        store_16_bytes(to + 64 * run, words, evict_normally());
      }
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
    const int first = block * 128 + lane() % 4 * 8;
    Byte* to = arguments.results + 2 * (row * HIDDEN + first);
    UNROLLED for (int run = 0; run < 4; run++) {
      Word words[4];
      UNROLLED for (int n = 0; n < 4; n++) {
        const int place = DownMap::place_of(8 * run + 2 * n);
        words[n] = two_bf16(sums.at(which, place), sums.at(which, place + 1));
      }
      if (is_inside<DOWN>(first + 32 * run)) {
        store_16_bytes(to + 64 * run, words, RESULTS_IN_L2 ? evict_last() : evict_normally());
      }
    }
  }
}
