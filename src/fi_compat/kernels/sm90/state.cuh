// What the kernel is given, and what its warps share.
//
// A *row* is a pair, numbered in the order of the experts' queues. A *block* of weights is 128 of
// their rows. A *part* is two blocks: the same one of the gate and of the up half, or two
// neighbours in the second GEMM. A *step* covers 128 of the depth.
#pragma once

#include "instructions.cuh"

enum Kind { GATE_UP, DOWN, END };

constexpr int HIDDEN_BLOCKS = HIDDEN / 128, INNER_BLOCKS = INNER / 128;
// An item of one step would be over before the scheduler had the next, so there it has two parts.
constexpr int DOWN_ROUNDS = INNER_BLOCKS == 1 ? 2 : 1;

DEVICE constexpr int steps_of(Kind kind) { return kind == GATE_UP ? HIDDEN_BLOCKS : INNER_BLOCKS; }
DEVICE constexpr int rounds_of(Kind kind) { return kind == GATE_UP ? 1 : DOWN_ROUNDS; }
DEVICE constexpr int parts_of(Kind kind) {
  return kind == GATE_UP ? INNER_BLOCKS : (HIDDEN_BLOCKS + 1) / 2;
}

// Side 0 is the gate, or the left neighbour. An odd last block is its own neighbour.
DEVICE int block_of(Kind kind, int expert, int part, int side) {
  if (kind == GATE_UP) return (2 * expert + (side ^ UP_FIRST)) * INNER_BLOCKS + part;
  return expert * HIDDEN_BLOCKS + min(2 * part + side, HIDDEN_BLOCKS - 1);
}

// All start at zero. The router has counted the pairs.
struct Counters {
  int pairs;
  int parts_done;  // Of the first GEMM, summed over the rows.
  int claims;      // Only the first expert's is used.
};

using GateUpMap = WeightMap<16>;
using DownMap = WeightMap<8>;

// As in kernel.py.
struct Arguments {
  GateUpMap gate_up;
  DownMap down;
  RowMap x_map;  // Only with SORTED_INPUT. Then `x` and its scales are by row, not by token.
  RowMap h_map;
  const Byte* x;
  const float* x_scale;
  Long x_scale_step, x_scale_stride;
  const float *gate_up_scale, *down_scale, *pair_weights;
  int* counts;
  Long apart;
  const int* queues;
  Long capacity;
  int* ids;
  Byte* h;
  float* h_scale;  // [INNER_BLOCKS, rows]
  Byte* results;
  Long rows;

  DEVICE Counters& counters(int expert) const {
    return *reinterpret_cast<Counters*>(counts + expert * apart);
  }
};

// One block's share of what its cluster has claimed: up to 128 rows by one part for each round.
struct Item {
  Kind kind;
  int expert, first_row, rows, first_part;
  int shares_weights;   // The other block has the same part, for other rows.
  int is_only_reader;   // No other cluster will want these weights.
  int pairs[128];       // Only for GATE_UP. Past `rows`, the last one is repeated.
};

struct Stage {
  Byte rows[2][64 * 128];
  Byte weights[2][128 * 128];
};

struct Scales {
  float rows[128];
  float weights[2];
};

constexpr int STAGES = 4, SLOTS = 4;

// Stages and items are both rings. *Turn* n of a ring of N uses place n % N, in phase n / N.
struct Shared {
  Stage stages[STAGES];
  Scales scales[STAGES];
  Barrier full[STAGES], empty[STAGES];

  Item items[SLOTS];
  Barrier posted[SLOTS], stored[SLOTS], vacant[SLOTS];

  // Block 0 claims for the cluster once the loaders have `wanted` it, and sends block 1 the claim.
  Barrier wanted, claimed;
  int claim;
  int pairs_of_expert[LOCAL];

  DEVICE void init_barriers() {
    for (int stage = 0; stage < STAGES; stage++) {
      full[stage].init(2 * (1 + 32));  // Each loader's TMA copies, and each of its threads.
      empty[stage].init(2 * 8);        // The multiplying warps of both blocks.
    }
    for (int slot = 0; slot < SLOTS; slot++) {
      posted[slot].init(32);
      stored[slot].init(8);
      vacant[slot].init(1);
    }
    wanted.init(2 * 2);
    claimed.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  DEVICE const Item& await_item(Word turn) {
    posted[turn % SLOTS].wait(turn / SLOTS);
    return items[turn % SLOTS];
  }
};

static_assert(sizeof(Arguments) == ARGUMENT_BYTES && sizeof(Shared) <= SHARED_BYTES);
