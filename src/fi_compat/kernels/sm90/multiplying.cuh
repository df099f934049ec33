// Two groups of four warps, each with 64 of an item's rows and both of its blocks of weights.
//
// One group applies its scales while the other has the tensor cores. That hides only about as long
// as a product takes, so the next step's addresses are worked out while a product is under way.
// They must stay in the warp's registers: a branch that the compiler cannot prove uniform
// moves them out, and costs 15%. Making the two warpgroups take strict turns, or giving WGMMA its
// rows in registers, is no faster.
#pragma once

#include "storing.cuh"
#include "tensor_cores.cuh"

DEVICE void release(Shared& shared, Word stage) {
  if (lane() < 2) shared.empty[stage].arrive_in_block(lane());
}

DEVICE void let_pass(Shared& shared, Word turn, Word end) {
  for (; turn != end; turn++) {
    shared.full[turn % STAGES].wait(turn / STAGES);
    __syncwarp();
    release(shared, turn % STAGES);
  }
}

struct StepScales {
  float upper, lower, left, right;
};

// Waiting for the next stage during a product takes the wait off the critical path, but holds this
// stage back from the loaders. That pays where the tensor cores are the limit, as sorting does.
constexpr bool OPENS_EARLY = SORTED_INPUT;

DEVICE void accumulate(Sums& left, Sums& right, Shared& shared, int group, int row,
                       bool was_gathered, Word turn, Word end) {
  constexpr int TO_NEXT_STAGE = sizeof(Stage) / OPERAND_UNIT;
  constexpr int TO_RIGHT_BLOCK = sizeof Stage::weights[0] / OPERAND_UNIT;
  Word stage = turn % STAGES, phase = turn / STAGES % 2;
  Word rows = operand_at(shared.stages[stage].rows[group]);
  Word weights = operand_at(shared.stages[stage].weights);
  const auto open_stage = [&]() -> StepScales {
    shared.full[stage].wait(phase);
    if (was_gathered) fence_shared_memory();
    const Scales& scales = shared.scales[stage];
    return {scales.rows[row], scales.rows[row + 8], scales.weights[0], scales.weights[1]};
  };

  Sums product;
  StepScales next = open_stage();
  NOT_UNROLLED do {
    start_product(product, rows, weights);
    const StepScales scales = next;
    const Word used = stage;
    const bool wraps = stage == STAGES - 1, has_more = ++turn != end;
    stage = (stage + 1) % STAGES;
    phase ^= wraps;
    wait_for_product(product);
    add_scaled(left, product, scales.upper * scales.left, scales.lower * scales.left);

    start_product(product, rows, weights + TO_RIGHT_BLOCK);
    const int distance = wraps ? (1 - STAGES) * TO_NEXT_STAGE : TO_NEXT_STAGE;
    rows += distance;
    weights += distance;
    if (OPENS_EARLY && has_more) next = open_stage();
    wait_for_product(product);
    release(shared, used);
    add_scaled(right, product, scales.upper * scales.right, scales.lower * scales.right);
    if (!OPENS_EARLY && has_more) next = open_stage();
  } while (turn != end);
}

DEVICE void multiply(Shared& shared, const Arguments& arguments, int group) {
  const int row = 64 * group + threadIdx.x / 32 % 4 * 16 + lane() / 4;
  for (Word items = 0, turn = 0;; items++) {
    const Item& item = shared.await_item(items);
    const Kind kind = Kind(uniform(item.kind));
    if (kind == END) return;
    for (int round = 0; round < rounds_of(kind); round++, turn += steps_of(kind)) {
      const int part = item.first_part + round;
      if (uniform(item.rows <= 64 * group || part >= parts_of(kind))) {
        let_pass(shared, turn, turn + steps_of(kind));
        continue;
      }
      Sums left = {}, right = {};
      const bool was_gathered = kind == GATE_UP && !SORTED_INPUT;
      accumulate(left, right, shared, group, row, was_gathered, turn, turn + steps_of(kind));
      if (kind == GATE_UP) {
        store_activated(left, right, item, row, arguments);
      } else {
        store_results(left, item, row, 2 * part, arguments);
        if (2 * part + 1 < HIDDEN_BLOCKS) store_results(right, item, row, 2 * part + 1, arguments);
      }
    }
    __syncwarp();
    if (lane() == 0) shared.stored[items % SLOTS].arrive();
  }
}
