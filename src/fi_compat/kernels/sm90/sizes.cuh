// How the two GEMMs are cut up.
//
// A *row* is a pair, numbered in the order of the experts' queues. A *block* of weights is 128 of
// their rows. A *part* is two blocks: the same one of the gate and of the up half, or two
// neighbours where there are no halves. A *step* covers 128 of the depth. Sizes are multiples of
// 16, and what lies past a matrix's edge is loaded as zeros.
//
// An *item* of work is some of an expert's rows by one part. A shallow one would be over before the
// scheduler had the next, so in the second GEMM an item has DOWN_ROUNDS parts, one in each *round*.
#pragma once

#include "instructions.cuh"

enum Kind { GATE_UP, DOWN, END };

// A block has at most this many items under way.
constexpr int SLOTS = 4;

constexpr int HIDDEN_BLOCKS = (HIDDEN + 127) / 128, INNER_BLOCKS = (INNER + 127) / 128;

DEVICE constexpr int steps_of(Kind kind) { return kind == GATE_UP ? HIDDEN_BLOCKS : INNER_BLOCKS; }
DEVICE constexpr int rounds_of(Kind kind) { return kind == GATE_UP ? 1 : DOWN_ROUNDS; }
DEVICE constexpr int columns_of(Kind kind) { return kind == GATE_UP ? INNER : HIDDEN; }
DEVICE constexpr int blocks_of(Kind kind) { return kind == GATE_UP ? INNER_BLOCKS : HIDDEN_BLOCKS; }
DEVICE constexpr bool has_halves(Kind kind) { return kind == GATE_UP && GATED; }
DEVICE constexpr int parts_of(Kind kind) {
  return has_halves(kind) ? blocks_of(kind) : (blocks_of(kind) + 1) / 2;
}

// Side 0 is the gate, or the left neighbour. Each half counts as a matrix.
DEVICE int matrix_of(Kind kind, int expert, int side) {
  return has_halves(kind) ? 2 * expert + (side ^ UP_FIRST) : expert;
}
DEVICE int block_of(Kind kind, int part, int side) {
  return has_halves(kind) ? part : 2 * part + side;
}

DEVICE constexpr int items_across(Kind kind) {
  return (parts_of(kind) + rounds_of(kind) - 1) / rounds_of(kind);
}

// One block's share of an item: these rows of the expert's queue, by the parts of one column.
struct Share {
  int first_slot, rows, column;
  bool shares_weights = false;  // The cluster's other block has the same parts, for other rows.
  bool is_only_reader = false;  // It is known that no other cluster will want these weights.
};
