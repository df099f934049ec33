// What FP8 operands look like in shared memory.
#pragma once

#include "activations.cuh"
#include "sizes.cuh"

// Copies a block of weights, reordered so that a thread's products are RUN neighbouring columns at
// a time. The tensor cores deal rows to four lanes, two to each in turn. So the first box has the
// first two rows of every run in the block, the second box the next two, and so on.
template <int RUN>
struct WeightMap : TensorMap {
  static constexpr int RUNS_IN_A_BLOCK = 128 / RUN;

  DEVICE void copy(Byte* to, int matrix, int block, int column, Barrier& landed,
                   Long policy) const {
    UNROLLED for (int row = 0; row < RUN; row += 2) {
      asm volatile(COPY_BOX("4d") ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                   ::"r"(address_of(to) + row * RUNS_IN_A_BLOCK * 128), "l"(this), "r"(column),
                   "r"(row), "r"(block * RUNS_IN_A_BLOCK), "r"(matrix), "r"(address_of(&landed)),
                   "l"(policy) : "memory");
    }
  }
  DEVICE void copy_to_both(Byte* to, int matrix, int block, int column, Barrier& landed,
                           Long policy) const {
    UNROLLED for (int row = 0; row < RUN; row += 2) {
      asm volatile(COPY_BOX("4d") ".multicast::cluster.L2::cache_hint"
                   " [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;"
                   ::"r"(address_of(to) + row * RUNS_IN_A_BLOCK * 128), "l"(this), "r"(column),
                   "r"(row), "r"(block * RUNS_IN_A_BLOCK), "r"(matrix), "r"(address_of(&landed)),
                   "h"(short{0b11}), "l"(policy) : "memory");
    }
  }

  DEVICE void prefetch(int matrix, int block) const {
    UNROLLED for (int row = 0; row < RUN; row += 2) {
      asm volatile(PREFETCH_BOX("4d") " [%0, {0, %1, %2, %3}];" ::"l"(this), "r"(row),
                   "r"(block * RUNS_IN_A_BLOCK), "r"(matrix));
    }
  }

  // Which of a thread's 32 products is the nth of the columns that it has.
  DEVICE static constexpr int place_of(int n) {
    return n % RUN / 2 * (RUNS_IN_A_BLOCK / 2) + n / RUN * 2 + n % 2;
  }

  // Where that column lies in the block.
  DEVICE static int column_of(int n) { return (n / RUN * 4 + lane() % 4) * RUN + n % RUN; }
};

using GateUpMap = WeightMap<16>;
using DownMap = WeightMap<8>;

struct Stage {
  Byte rows[2][64 * 128];
  Byte weights[2][128 * 128];
};

// scaling.cuh says what goes into these two.
struct Scales {
  float rows[128];
  float weights[2];
};

struct alignas(16) Factors {
  float of_columns[DOWN_ROUNDS][2][128];
  float biases[2][128];
  float of_rows[128];
  float of_matrices[2];
  Terms terms;
};

constexpr int STAGES = 4;

struct Buffers {
  Stage stages[STAGES];
  Scales scales[STAGES];
  Factors factors[SLOTS];
};
