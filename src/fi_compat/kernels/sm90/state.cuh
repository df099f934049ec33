// What the kernel is given, and what its warps share.
#pragma once

#include "sizes.cuh"
#if FOUR_BITS
#include "fp4/buffers.cuh"
#include "fp4/tiling.cuh"
#else
#include "fp8/buffers.cuh"
#include "fp8/tiling.cuh"
#endif

// All start at zero. The router has counted the pairs.
struct Counters {
  int pairs;
  int parts_done;  // Of the first GEMM, summed over the rows.
  int claims;      // Only the first expert's is used.
};

struct ByExpert {
  const float* first;
  Long stride;
};

// As in kernel.py.
struct Arguments {
  GateUpMap gate_up;
  DownMap down;
  RowMap x_map;  // Only with SORTED_INPUT. Then `x` is by row, not by token, as block scales are.
  RowMap h_map;
  const Byte* x;
  const float* x_scale;
  Long x_scale_step, x_scale_stride;
  ByExpert gate_scale, up_scale, down_scale;
  const float *bias, *alpha, *beta, *limit, *up_limit;
  const float* pair_weights;
  int* counts;
  Long apart;
  const int* queues;
  Long capacity;
  int* ids;
  Byte* h;
  float* h_scale;  // [INNER_BLOCKS, rows]
  Byte* results;
  Long rows;
  Long floods_l2;  // The results are larger than `_FLOOD`, in fp8_launch.py.
  const Byte *gate_up_groups, *down_groups;  // The scales of four-bit weights.

  DEVICE Counters& counters(int expert) const {
    return *reinterpret_cast<Counters*>(counts + expert * apart);
  }

  DEVICE const float* weight_scales(Kind kind, int side, int expert) const {
    const ByExpert& scales = kind == DOWN ? down_scale : GATED && side ? up_scale : gate_scale;
    return scales.first + expert * scales.stride;
  }
};

// One block's share of what its cluster has claimed: up to 128 rows by one part for each round.
struct Item {
  Kind kind;
  int expert, first_row, rows, first_part;
  int shares_weights, is_only_reader;  // As in `Share`.
  int pairs[128];                      // Only for GATE_UP. Past `rows`, the last one is repeated.
};

// Stages and items are both rings. *Turn* n of a ring of N uses place n % N, in phase n / N.
struct Shared : Buffers {
  Barrier full[STAGES], empty[STAGES];

  Item items[SLOTS];
  Barrier posted[SLOTS], vacant[SLOTS];

  // Block 0 claims for the cluster once the loaders have `wanted` it, and sends it on.
  Barrier wanted, claimed;
  int claim;
  int pairs_of_expert[LOCAL];

  DEVICE void init_barriers() {
    for (int stage = 0; stage < STAGES; stage++) {
      full[stage].init(2 * (1 + 32));  // Each loader's TMA copies, and each of its threads.
      empty[stage].init(CLUSTER * 8);  // The multiplying warps of every block.
    }
    for (int slot = 0; slot < SLOTS; slot++) {
      posted[slot].init(32);
      vacant[slot].init(1);
    }
    wanted.init(CLUSTER * 2);
    claimed.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  DEVICE const Item& await_item(Word turn) {
    posted[turn % SLOTS].wait(turn / SLOTS);
    return items[turn % SLOTS];
  }

  // A multiplying warp is done with this stage.
  DEVICE void release(Word stage) {
    if (lane() < CLUSTER) empty[stage].arrive_in_block(lane());
  }

  // It has no use for these turns' stages.
  DEVICE void let_pass(Word turn, Word end) {
    for (; turn != end; turn++) {
      full[turn % STAGES].wait(turn / STAGES);
      __syncwarp();
      release(turn % STAGES);
    }
  }
};

// The multiplying warps tell the reporting one that they have stored an item. It sleeps at a
// numbered barrier. At a `Barrier` it would poll, and take cycles from the warps beside it.
constexpr int FIRST_FREE_BARRIER = 1 + SLOTS;

DEVICE void note_stored(Word turn) {
  __syncwarp();
  arrive_at(1 + turn % SLOTS, 9 * 32);
}
DEVICE void await_stored(Word turn) {
  __syncwarp();
  sync_at(1 + turn % SLOTS, 9 * 32);
}

static_assert(sizeof(Arguments) == ARGUMENT_BYTES && sizeof(Shared) <= SHARED_BYTES);
