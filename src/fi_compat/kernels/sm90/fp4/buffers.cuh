// What the operands look like in shared memory, for four-bit weights and rows in bf16.
//
// The weights are read as a checkpoint stores them. GROUP of them share a scale of one byte.
#pragma once

#include "sizes.cuh"

// A step of one row of weights.
constexpr int STEP_BYTES = 64, SCALES_IN_A_STEP = 128 / GROUP;

struct WeightMap : TensorMap {
  DEVICE void copy(Byte* to, int matrix, int block, int step, Barrier& landed, Long policy) const {
    asm volatile(COPY_BOX("3d") ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(address_of(to)), "l"(this), "r"(step * STEP_BYTES), "r"(128 * block),
                 "r"(matrix), "r"(address_of(&landed)), "l"(policy) : "memory");
  }
  DEVICE void prefetch(int matrix, int block) const {
    asm volatile(PREFETCH_BOX("3d") " [%0, {0, %1, %2}];" ::"l"(this), "r"(128 * block),
                 "r"(matrix));
  }
};

using GateUpMap = WeightMap;
using DownMap = WeightMap;

// A step of a row has 256 bytes, which the tensor cores want as two swizzled halves.
struct Stage {
  Byte rows[2][TILE_ROWS * 128];
  Byte weights[2][128 * STEP_BYTES];
};

// A row of scales may start at any byte, which TMA cannot follow. So threads copy the whole words
// around 16 scales of each row: its *window*, which serves several steps. Windows have a ring of
// their own. It needs no barriers, since it is as long as that of the stages, and moves no faster.
constexpr int WINDOW_BYTES = 20, STEPS_IN_A_WINDOW = 16 / SCALES_IN_A_STEP;

DEVICE constexpr int scales_in_a_row(Kind kind) {
  return (kind == GATE_UP ? HIDDEN : INNER) / GROUP;
}

constexpr int ROOM = SHARED_BYTES - 7 * 1024;  // The rest is for `Shared`'s own members.
constexpr int STAGES = ROOM / (sizeof(Stage) + 2 * 128 * WINDOW_BYTES);

struct Buffers {
  Stage stages[STAGES];
  Byte windows[STAGES][2][128 * WINDOW_BYTES];
};
