// Two groups of four warps, each with 64 of an item's rows and both of its blocks of weights.
//
// One group applies its scales while the other has the tensor cores. That hides only about as long
// as a product takes, so the next step's addresses are worked out while a product is under way.
// They must stay in the warp's registers: a branch that the compiler cannot prove uniform
// moves them out, and costs 15%. Making the two warpgroups take strict turns, or giving WGMMA its
// rows in registers, is no faster.
#pragma once

#include "fp8/scaling.cuh"
#include "fp8/storing.cuh"
#include "fp8/tensor_cores.cuh"

struct StepScales {
  float upper, lower, left, right;
};

// Waiting for the next stage during a product takes the wait off the critical path, but holds this
// stage back from the loaders. That pays where the tensor cores are the limit, as sorting does.
constexpr bool OPENS_EARLY = SORTED_INPUT;

DEVICE void accumulate_scaled(Sums& left, Sums& right, Shared& shared, int group, int row,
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
    if (BY_CHANNEL) return {scales.rows[row], scales.rows[row + 8], 1, 1};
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
    shared.release(used);
    add_scaled(right, product, scales.upper * scales.right, scales.lower * scales.right);
    if (!OPENS_EARLY && has_more) next = open_stage();
  } while (turn != end);
}

// For a second GEMM of up to 64 rows, where one group would be idle: each takes one block instead.
// That shortens a batch's last items, which are too few for memory to be the limit.
DEVICE void accumulate_one_side(Sums& sums, Shared& shared, int side, int row, Word turn) {
  Sums product;
  NOT_UNROLLED for (int step = 0; step < INNER_BLOCKS; step++, turn++) {
    const Stage& stage = shared.stages[turn % STAGES];
    const Scales& scales = shared.scales[turn % STAGES];
    shared.full[turn % STAGES].wait(turn / STAGES);
    start_product(product, operand_at(stage.rows[0]), operand_at(stage.weights[side]));
    const float of_weights = BY_CHANNEL ? 1 : scales.weights[side];
    const float upper = scales.rows[row] * of_weights, lower = scales.rows[row + 8] * of_weights;
    wait_for_product(product);
    shared.release(turn % STAGES);
    add_scaled(sums, product, upper, lower);
  }
}

// The tensor cores add FP8 products with about 14 bits, and cut off the rest. Where all products
// have one sign, a long sum would come out far too small. So it starts anew after this many steps.
constexpr int STEPS_IN_PLACE = 8;

// For a first GEMM whose scales can wait until the end.
DEVICE void accumulate_in_place(Sums& left, Sums& right, Shared& shared, int group, Word turn) {
  Carried from_left = {}, from_right = {};
  NOT_UNROLLED for (int first = 0;; first += STEPS_IN_PLACE) {
    const int end = min(first + STEPS_IN_PLACE, HIDDEN_BLOCKS);
    NOT_UNROLLED for (int step = first; step < end; step++, turn++) {
      const Stage& stage = shared.stages[turn % STAGES];
      const Word rows = operand_at(stage.rows[group]), weights = operand_at(stage.weights);
      shared.full[turn % STAGES].wait(turn / STAGES);
      if (!SORTED_INPUT) fence_shared_memory();
      start_products(left, right, rows, weights, step != first);
      wait_for_products(left, right);
      shared.release(turn % STAGES);
    }
    if (end == HIDDEN_BLOCKS) break;
    from_left.add(left);
    from_right.add(right);
  }
  if (HIDDEN_BLOCKS > STEPS_IN_PLACE) {
    from_left.add_to(left);
    from_right.add_to(right);
  }
}

DEVICE void end_gate_up(Sums& left, Sums& right, const Item& item, const Factors& factors, int row,
                        const Arguments& arguments) {
  const int block = block_of(GATE_UP, item.first_part, 0);
  finish_gate_up(left, factors, item, row, 0, arguments);
  finish_gate_up(right, factors, item, row, 1, arguments);
  store_activated(left, GATED ? right : left, factors.terms, item, row, block, arguments);
  if (!GATED && block + 1 < INNER_BLOCKS) {
    store_activated(right, right, factors.terms, item, row, block + 1, arguments);
  }
}

DEVICE void end_down(Sums& sums, const Item& item, const Factors& factors, int row, int round,
                     int side, const Arguments& arguments) {
  const int block = block_of(DOWN, item.first_part + round, side);
  if (side == 1 && block >= HIDDEN_BLOCKS) return;
  if (BY_CHANNEL) scale_by_channel(sums, factors, round, side);
  store_results(sums, item, row, block, arguments);
}

DEVICE void multiply(Shared& shared, const Arguments& arguments, int group) {
  const int row = 64 * group + threadIdx.x / 32 % 4 * 16 + lane() / 4;
  for (Word items = 0, turn = 0;; items++) {
    const Item& item = shared.await_item(items);
    const Factors& factors = shared.factors[items % SLOTS];
    const Kind kind = Kind(uniform(item.kind));
    if (kind == END) return;
    for (int round = 0; round < rounds_of(kind); round++, turn += steps_of(kind)) {
      const Word end = turn + steps_of(kind);
      const int rows = uniform(item.first_part + round < parts_of(kind) ? item.rows : 0);
      if (kind == DOWN && 0 < rows && rows <= 64) {
        Sums sums = {};
        accumulate_one_side(sums, shared, group, row % 64, turn);
        end_down(sums, item, factors, row % 64, round, group, arguments);
        continue;
      }
      if (rows <= 64 * group) {
        shared.let_pass(turn, end);
        continue;
      }
      Sums left = {}, right = {};
      if (!scales_each_step(kind)) {
        accumulate_in_place(left, right, shared, group, turn);
        end_gate_up(left, right, item, factors, row, arguments);
        continue;
      }
      const bool was_gathered = kind == GATE_UP && !SORTED_INPUT;
      accumulate_scaled(left, right, shared, group, row, was_gathered, turn, end);
      if (kind == GATE_UP) {
        end_gate_up(left, right, item, factors, row, arguments);
      } else {
        end_down(left, item, factors, row, round, 0, arguments);
        end_down(right, item, factors, row, round, 1, arguments);
      }
    }
    note_stored(items);
  }
}
