// How each format's scales reach the sums. SCALE_ROWS weight rows share a scale: 128 in a block,
// 1 for scales by channel, and 0 stands for the whole matrix.
//
// A scale that varies along the depth is applied at every step, and travels in a stage's `Scales`.
// Any other is applied once at the end, and travels in the item's `Factors`, as the terms do.
//
//                  block FP8       per-channel                    per-tensor
//   first GEMM     at every step   at the end                     at the end
//   second GEMM    at every step   the rows' at every step,       at every step
//                                  the weights' at the end
#pragma once

#include "fp8/tensor_cores.cuh"
#include "state.cuh"

constexpr bool BY_BLOCK = SCALE_ROWS == 128, BY_CHANNEL = SCALE_ROWS == 1;

DEVICE constexpr bool scales_each_step(Kind kind) { return BY_BLOCK || kind == DOWN; }

DEVICE const float* scale_of_token(int pair, const Arguments& arguments) {
  return arguments.x_scale + Word(pair) / TOP_K * arguments.x_scale_stride;
}

// A loading warp's way through the scales of its side: each lane has two rows, and one has the
// weights. Rows past the last take the last one's.
template <Kind KIND>
struct StepScaleLoader {
  const float *of_rows[2], *of_weights;
  Long row_step;

  DEVICE StepScaleLoader(const Item& item, int block, int side, const Arguments& arguments) {
    of_weights = arguments.weight_scales(KIND, side, item.expert);
    if (BY_BLOCK) of_weights += min(block, blocks_of(KIND) - 1) * steps_of(KIND);
    row_step = KIND == GATE_UP ? arguments.x_scale_step : arguments.rows;
    UNROLLED for (int n = 0; n < 2; n++) {
      const int row = 64 * side + 32 * n + lane();
      if (KIND == GATE_UP && !SORTED_INPUT) {
        of_rows[n] = scale_of_token(item.pairs[row], arguments);
      } else {
        const float* scales = KIND == GATE_UP ? arguments.x_scale : arguments.h_scale;
        of_rows[n] = scales + item.first_row + min(row, item.rows - 1);
      }
    }
  }

  DEVICE void copy_for_weights(float& to) const {
    if (scales_each_step(KIND) && !BY_CHANNEL) copy_float(to, of_weights);
  }

  DEVICE void copy_for_rows_and_advance(float* to, int rows) {
    UNROLLED for (int n = 0; n < 2; n++) {
      if (scales_each_step(KIND) && 32 * n < rows) copy_float(to[32 * n + lane()], of_rows[n]);
      of_rows[n] += row_step;
    }
    of_weights += BY_BLOCK;
  }
};

// Columns past the matrix's last get zeros.
DEVICE void copy_columns(float (&to)[128], const float* from, int block, int columns) {
  UNROLLED for (int n = 0; n < 4; n++) {
    const int column = 128 * block + 32 * n + lane();
    copy_word_or_zero(address_of(to + 32 * n + lane()), from + column, column < columns);
  }
}

// One side's. They have landed by the time that the next stage which this warp fills is full.
template <Kind KIND>
DEVICE void load_factors(Factors& factors, const Item& item, int round, int block, int side,
                         const Arguments& arguments) {
  const float* scales = arguments.weight_scales(KIND, side, item.expert);
  if (BY_CHANNEL) copy_columns(factors.of_columns[round][side], scales, block, columns_of(KIND));
  if (KIND == DOWN) return;
  if (!BY_BLOCK) {
    UNROLLED for (int n = 0; n < 2; n++) {
      const int row = 64 * side + 32 * n + lane();
      copy_float(factors.of_rows[row], scale_of_token(item.pairs[row], arguments));
    }
    if (!BY_CHANNEL && lane() == 0) copy_float(factors.of_matrices[side], scales);
  }
  if (HAS_BIAS) {
    const Long matrix = GATED ? 2 * item.expert + side : item.expert;
    copy_columns(factors.biases[side], arguments.bias + matrix * INNER, block, INNER);
  }
  if (side == 0 && lane() == 0) {
    if (HAS_ALPHA) copy_float(factors.terms.alpha, arguments.alpha + item.expert);
    if (HAS_BETA) copy_float(factors.terms.beta, arguments.beta + item.expert);
    if (HAS_LIMIT) copy_float(factors.terms.limit, arguments.limit + item.expert);
    if (HAS_LIMIT) copy_float(factors.terms.up_limit, arguments.up_limit + item.expert);
  }
}

// Turns one side's sums into the values that the activation takes.
DEVICE void finish_gate_up(Sums& sums, const Factors& factors, const Item& item, int upper_row,
                           int side, const Arguments& arguments) {
  float of_rows[2];
  UNROLLED for (int which = 0; which < 2; which++) {
    const int row = upper_row + 8 * which;
    of_rows[which] = ON_INPUT ? arguments.pair_weights[item.pairs[row]] : 1;
    if (!BY_BLOCK) of_rows[which] *= factors.of_rows[row];
    if (!BY_BLOCK && !BY_CHANNEL) of_rows[which] *= factors.of_matrices[side];
  }
  UNROLLED for (int n = 0; n < 32; n++) {
    const int column = GateUpMap::column_of(n);
    UNROLLED for (int which = 0; which < 2; which++) {
      float& value = sums.at(which, GateUpMap::place_of(n));
      value *= of_rows[which];
      if (BY_CHANNEL) value *= factors.of_columns[0][side][column];
      if (HAS_BIAS) value += factors.biases[side][column];
    }
  }
}

DEVICE void scale_by_channel(Sums& sums, const Factors& factors, int round, int side) {
  UNROLLED for (int n = 0; n < 32; n++) {
    const float scale = factors.of_columns[round][side][DownMap::column_of(n)];
    sums.at(0, DownMap::place_of(n)) *= scale;
    sums.at(1, DownMap::place_of(n)) *= scale;
  }
}
