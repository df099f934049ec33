// Hands out the work: all of the first GEMM, expert by expert, and then all of the second.
//
// Items are claimed from a counter. Dealt out in advance, those that share weights would drift
// apart in time, and each would read them from memory. It also rules out a deadlock, however few
// clusters fit on the GPU: an item waits only for earlier ones, and those are all under way.
//
// Other orders are no faster: an expert's second GEMM soon after its first, or items claimed by
// L2 partition. Summing the results beside the second GEMM gains only on a few narrow shapes.
#pragma once

#include "state.cuh"

struct Place {
  Kind kind;
  int expert, index;
};

// Finds a claim among 2 x LOCAL runs of items, 32 runs at a time. Claims only ever rise.
struct Cursor {
  int first_run = 0, items_before = 0;

  DEVICE Place advance_to(int claim, const Shared& shared) {
    for (; first_run < 2 * LOCAL; first_run += 32) {
      const int items = items_in(first_run + lane(), shared);
      const int in_all = __reduce_add_sync(WHOLE_WARP, items);
      if (claim < items_before + in_all) return among(items, claim - items_before);
      items_before += in_all;
    }
    return {END};
  }

  DEVICE static int items_in(int run, const Shared& shared) {
    if (run >= 2 * LOCAL) return 0;
    return Tiling(run < LOCAL ? GATE_UP : DOWN, shared.pairs_of_expert[run % LOCAL]).items();
  }

  DEVICE Place among(int items, int index) const {
    int so_far = items;
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(WHOLE_WARP, so_far, distance);
      so_far += lane() >= distance ? earlier : 0;
    }
    const int passed = __popc(__ballot_sync(WHOLE_WARP, so_far <= index));
    const int run = first_run + passed, before = __shfl_sync(WHOLE_WARP, so_far - items, passed);
    return {run < LOCAL ? GATE_UP : DOWN, run % LOCAL, index - before};
  }
};

// The result is in block 0's first lane.
DEVICE int start_claim(Shared& shared, const Arguments& arguments, Word turn) {
  if (rank_in_cluster() != 0) return 0;
  shared.wanted.wait(turn - 1);
  return lane() == 0 ? atomicAdd(&arguments.counters(0).claims, 1) : 0;
}

DEVICE int spread_claim(Shared& shared, int claim, Word turn) {
  if (rank_in_cluster() == 0) {
    if (CLUSTER == 2 && lane() == 0) send_to_block(1, shared.claim, claim, shared.claimed);
    return uniform(claim);
  }
  if (lane() == 0) shared.claimed.arrive_expecting(sizeof claim);
  shared.claimed.wait(turn);
  return shared.claim;
}

DEVICE int rows_before(int expert, const Shared& shared) {
  int rows = 0;
  UNROLLED for (int first = 0; first < LOCAL; first += 32) {
    rows += first + lane() < expert ? shared.pairs_of_expert[first + lane()] : 0;
  }
  return __reduce_add_sync(WHOLE_WARP, rows);
}

// The item with the first part also notes each pair's row beside its id, for the final sum.
DEVICE void list_pairs(int (&pairs)[128], const Item& item, int slot, const Arguments& arguments) {
  const int* queue = arguments.queues + item.expert * arguments.capacity + slot;
  int loaded[4];
  UNROLLED for (int n = 0; n < 4; n++) {
    loaded[n] = __ldcg(queue + min(32 * n + lane(), item.rows - 1));
  }
  UNROLLED for (int n = 0; n < 4; n++) {
    const int row = 32 * n + lane();
    pairs[row] = loaded[n];
    if (item.first_part == 0 && row < item.rows) {
      arguments.ids[loaded[n]] = (item.first_row + row) << ID_BITS | item.expert;
    }
  }
}

DEVICE void wait_for_first_gemm(const Item& item, int pairs, const Arguments& arguments) {
  const int* done = &arguments.counters(item.expert).parts_done;
  while (load_acquiring(done) < pairs * parts_of(GATE_UP)) __nanosleep(100);
}

// The queues may lie in the last rows of `results`. Those are written only when every expert's
// first GEMM is done with its queue. Their items come last, so they seldom have to wait.
DEVICE void wait_for_all_queues(const Item& item, const Shared& shared,
                                const Arguments& arguments) {
  const Byte* first = arguments.results + Long(item.first_row) * 2 * HIDDEN;
  const Byte* queues = reinterpret_cast<const Byte*>(arguments.queues);
  const Byte* end_of_queues = queues + LOCAL * arguments.capacity * sizeof(int);
  if (first >= end_of_queues || first + Long(item.rows) * 2 * HIDDEN <= queues) return;
  for (bool is_read = false; !is_read; is_read = __all_sync(WHOLE_WARP, is_read)) {
    is_read = true;
    for (int expert = lane(); expert < LOCAL; expert += 32) {
      const volatile int& done = arguments.counters(expert).parts_done;
      is_read &= done >= shared.pairs_of_expert[expert] * parts_of(GATE_UP);
    }
  }
  __threadfence();
}

DEVICE void describe(Item& item, Place place, const Shared& shared, const Arguments& arguments) {
  const int pairs = shared.pairs_of_expert[place.expert];
  const Share share = Tiling(place.kind, pairs).share_of(place.index);
  const int first_row = rows_before(place.expert, shared) + share.first_slot;
  if (lane() == 0) {
    item.expert = place.expert;
    item.first_row = first_row;
    item.rows = share.rows;
    item.first_part = share.column * rounds_of(place.kind);
    item.shares_weights = share.shares_weights;
    item.is_only_reader = share.is_only_reader;
  }
  __syncwarp();
  if (item.rows == 0) return;
  if (place.kind == GATE_UP) {
    list_pairs(item.pairs, item, share.first_slot, arguments);
  } else {
    if (FOUR_BITS) wait_for_all_queues(item, shared, arguments);
    wait_for_first_gemm(item, pairs, arguments);
  }
}

DEVICE void schedule(Shared& shared, const Arguments& arguments) {
  int claim = start_claim(shared, arguments, 0);
  UNROLLED for (int first = 0; first < LOCAL; first += 32) {
    const int expert = first + lane();
    if (expert < LOCAL) shared.pairs_of_expert[expert] = __ldcg(&arguments.counters(expert).pairs);
  }
  __syncwarp();

  Cursor cursor;
  for (Word turn = 0;; claim = start_claim(shared, arguments, ++turn)) {
    const Place place = cursor.advance_to(spread_claim(shared, claim, turn), shared);
    Item& item = shared.items[turn % SLOTS];
    shared.vacant[turn % SLOTS].wait(turn / SLOTS - 1);
    if (lane() == 0) item.kind = place.kind;
    if (place.kind != END) describe(item, place, shared, arguments);
    shared.posted[turn % SLOTS].arrive();
    if (place.kind == END) return;
  }
}

// Releasing waits for the stores to reach L2, so it is left to a warp with nothing else to do.
DEVICE void report(Shared& shared, const Arguments& arguments) {
  for (Word turn = 0;; turn++) {
    const Item& item = shared.await_item(turn);
    if (item.kind == END) return;
    await_stored(turn);
    if (lane() != 0) continue;
    if (item.kind == GATE_UP) add_releasing(&arguments.counters(item.expert).parts_done, item.rows);
    shared.vacant[turn % SLOTS].arrive();
  }
}
