// What ends each GEMM, and the rows of weights that a thread must take for that.
//
// A thread has four of a part's 256 rows of weights, and may pick them freely. They are picked so
// that it can store straight from its registers, and so that each two neighbouring quads of lanes
// read an even and an odd row, which lie in different banks.
#pragma once

#include "activations.cuh"
#include "fp4/decoding.cuh"
#include "fp4/tensor_cores.cuh"
#include "state.cuh"

DEVICE int multiplying_warp() { return threadIdx.x / 32 - 4; }
DEVICE int quad() { return lane() / 4; }

// In the first GEMM, the same two rows of each side. Their results are neighbours in the order that
// reading.cuh wants. In the second, four neighbouring rows, which odd quads swap in pairs.
DEVICE int weight_row(Kind kind, int nth) {
  const int warp = multiplying_warp(), is_odd = quad() % 2;
  if (kind == DOWN) return 32 * warp + 4 * quad() + (nth ^ is_odd);
  return nth / 2 * 128 + quad() / 2 * 32 + warp / 2 * 8 + nth % 2 * 4 + warp % 2 * 2 + is_odd;
}

// These are read before the products, which hide the wait.
struct Factors {
  float of_sides[2] = {IN_THE_SUM, IN_THE_SUM}, biases[4] = {};
  Terms terms = {};

  DEVICE Factors(Kind kind, int expert, int part, const Arguments& arguments) {
    if (HAS_GLOBAL_SCALE) {
      UNROLLED for (int side = 0; side < 2; side++) {
        of_sides[side] *= *arguments.weight_scales(kind, side, expert);
      }
    }
    if (kind == DOWN) return;
    if (HAS_ALPHA) terms.alpha = arguments.alpha[expert];
    if (HAS_BETA) terms.beta = arguments.beta[expert];
    if (HAS_LIMIT) terms.limit = arguments.limit[expert];
    if (HAS_LIMIT) terms.up_limit = arguments.up_limit[expert];
    UNROLLED for (int nth = 0; nth < 4; nth++) {
      const int side = nth / 2;
      const int column = 128 * block_of(GATE_UP, part, side) + weight_row(GATE_UP, nth % 2);
      const Long matrix = GATED ? 2 * expert + side : expert;
      if (HAS_BIAS && column < INNER) biases[nth] = arguments.bias[matrix * INNER + column];
    }
  }
};

// Calls `store(row, eight, neighbour)` for each of the item's rows of which this thread has sums.
template <typename Store>
DEVICE void for_each_row(int rows, Store store) {
  UNROLLED for (int eight = 0; eight < TILE_ROWS / 8; eight++) {
    if (8 * eight >= rows) return;
    UNROLLED for (int neighbour = 0; neighbour < 2; neighbour++) {
      store(8 * eight + lane() % 4 * 2 + neighbour, eight, neighbour);
    }
  }
}

// Columns past the last come out as zeros, which pad the row.
DEVICE void store_activated(const Sums (&sums)[2], const Factors& factors, const Item& item,
                            int rows, int part, const Arguments& arguments) {
  constexpr int WORDS_IN_A_ROW = INNER_BLOCKS * 64;
  const int block = block_of(GATE_UP, part, 0);
  Word* to = reinterpret_cast<Word*>(arguments.h) + Long(item.first_row) * WORDS_IN_A_ROW +
             block * 64 + multiplying_warp() * 8 + quad() % 2 * 4 + quad() / 2;
  for_each_row(rows, [&](int row, int eight, int neighbour) {
    const float weight = ON_INPUT ? arguments.pair_weights[item.pairs[row]] : 1;
    const auto value = [&](int side, int which) {
      const float factor = factors.of_sides[side] * weight;
      const float scaled = sums[side].at(which, eight, neighbour) * factor;
      return HAS_BIAS ? scaled + factors.biases[2 * side + which] : scaled;
    };
    UNROLLED for (int side = 0; side < (GATED ? 1 : 2); side++) {
      const int up = GATED ? 1 : side;
      const Word two = two_bf16(ACTIVATION(value(side, 0), value(up, 0), factors.terms),
                                ACTIVATION(value(side, 1), value(up, 1), factors.terms));
      if (row < rows && block + side < INNER_BLOCKS) to[row * WORDS_IN_A_ROW + side * 64] = two;
    }
  });
}

// The rows are to stay in L2, as finalize.py describes.
DEVICE void store_results(const Sums (&sums)[2], const Factors& factors, const Item& item, int rows,
                          int part, const Arguments& arguments) {
  const int column = 256 * part + 32 * multiplying_warp() + 4 * quad();
  const bool is_inside = HIDDEN % 256 == 0 || column < HIDDEN;
  const Word order = quad() % 2 ? 0x1032 : 0x3210;
  const Long policy = RESULTS_IN_L2 ? evict_last() : evict_normally();
  Byte* to = arguments.results + 2 * (Long(item.first_row) * HIDDEN + column);
  for_each_row(rows, [&](int row, int eight, int neighbour) {
    const auto two_of = [&](const Sums& some) {
      const float upper = some.at(0, eight, neighbour), lower = some.at(1, eight, neighbour);
      const float factor = factors.of_sides[0];
      return __byte_perm(two_bf16(upper * factor, lower * factor), 0, order);
    };
    const Word first = two_of(sums[0]), second = two_of(sums[1]);
    if (row < rows && is_inside) store_8_bytes(to + row * (2 * HIDDEN), first, second, policy);
  });
}
