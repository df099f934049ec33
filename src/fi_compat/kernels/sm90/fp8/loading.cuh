// Fills the ring of stages. Each of two warps has a side: 64 of the rows, and one block of weights.
//
// TMA loads the weights, and rows that are sorted by expert. Rows still in token order have to be
// gathered by the threads, which slows the tensor cores' reads of shared memory: on an H100 a step
// takes about 1400 cycles gathered and 1100 sorted, where the tensor cores need 1024. That is what
// limits long batches. Sorting first pays only for wide experts, which read each row many times.
// Prefetching later steps' weights into L2 gains nothing.
#pragma once

#include "fp8/scaling.cuh"
#include "state.cuh"

// Eight lanes copy a row, and the warp copies four at a time.
struct Gatherer {
  Word tokens[16];

  DEVICE Gatherer(const int* pairs) {
    UNROLLED for (int n = 0; n < 16; n++) tokens[n] = Word(pairs[4 * n + lane() / 8]) / TOP_K;
  }

  // In the swizzled layout, piece p of row r lies in place p ^ r % 8.
  DEVICE void copy(Byte* to, const Byte* x, int column, int rows) const {
    const int row = lane() / 8, piece = lane() % 8;
    const bool is_inside = HIDDEN % 128 == 0 || column + piece * 16 < HIDDEN;
    const Byte* from = x + column + is_inside * piece * 16;
    const Word in_first_rows = address_of(to) + row * 128 + (piece ^ row) * 16;
    UNROLLED for (int n = 0; n < 16; n++) {
      if (n % 4 == 0 && 4 * n >= rows) return;
      const Word place = (in_first_rows ^ n % 2 * 4 * 16) + n * 4 * 128;
      if (HIDDEN % 128 == 0) {
        copy_16_bytes(place, from + Long(tokens[n]) * HIDDEN);
      } else {
        copy_16_bytes_or_zeros(place, from + Long(tokens[n]) * HIDDEN, is_inside);
      }
    }
  }
};

template <Kind KIND, typename Map>
DEVICE void load_item(Shared& shared, const Arguments& arguments, const Item& item,
                      Factors& factors, int side, const Map& weights, Word& turn) {
  constexpr int STEPS = steps_of(KIND);
  constexpr bool GATHERS = KIND == GATE_UP && !SORTED_INPUT;
  const int all_rows = uniform(item.rows), first_row = uniform(item.first_row) + 64 * side;
  const int matrix = matrix_of(KIND, uniform(item.expert), side);
  const int first_part = uniform(item.first_part);
  const bool shares_weights = uniform(item.shares_weights);
  const bool goes_first = uniform(item.is_only_reader) && (KIND == GATE_UP || !arguments.floods_l2);
  const Long policy = goes_first ? evict_first() : evict_normally();
  const Word turn_to_claim = turn + max(rounds_of(KIND) * STEPS - STEPS_TO_CLAIM, 0);
  const RowMap& row_map = KIND == GATE_UP ? arguments.x_map : arguments.h_map;
  const Gatherer gatherer(item.pairs + 64 * side);
  if (KIND == DOWN) fence_global_memory();

  for (int part = first_part; part < first_part + rounds_of(KIND); part++) {
    // A block with nothing to do still goes through the turns, to stay in step with the other.
    const bool is_busy = all_rows > 0 && part < parts_of(KIND);
    const int rows = is_busy ? all_rows - 64 * side : 0, block = block_of(KIND, part, side);
    const bool copies_rows = !GATHERS && rows > 0;
    const int bytes = is_busy * sizeof Stage::weights[0] + copies_rows * sizeof Stage::rows[0];
    StepScaleLoader<KIND> step_scales(item, block, side, arguments);
    if (is_busy) load_factors<KIND>(factors, item, part - first_part, block, side, arguments);

    NOT_UNROLLED for (int column = 0; column < 128 * STEPS; column += 128, turn++) {
      if (turn == turn_to_claim && lane() == 0) shared.wanted.arrive_in_block(0);
      Stage& stage = shared.stages[turn % STAGES];
      Scales& scales = shared.scales[turn % STAGES];
      Barrier& full = shared.full[turn % STAGES];
      shared.empty[turn % STAGES].wait(turn / STAGES - 1);
      if (is_elected_lane()) {
        full.arrive_expecting(bytes);
        if (is_busy) {
          if (!shares_weights) {
            weights.copy(stage.weights[side], matrix, block, column, full, policy);
          } else if (side == rank_in_cluster()) {
            weights.copy_to_both(stage.weights[side], matrix, block, column, full, policy);
          }
          if (copies_rows) row_map.copy(stage.rows[side], first_row, column, full);
          step_scales.copy_for_weights(scales.weights[side]);
        }
      }
      if (GATHERS) gatherer.copy(stage.rows[side], arguments.x, column, rows);
      step_scales.copy_for_rows_and_advance(scales.rows + 64 * side, rows);
      full.arrive_when_copied();
    }
  }
}

DEVICE void load(Shared& shared, const Arguments& arguments, int side) {
  for (Word items = 0, turn = 0;; items++) {
    const Item& item = shared.await_item(items);
    const int kind = uniform(item.kind);
    if (kind == END) return;
    Factors& factors = shared.factors[items % SLOTS];
    if (kind == GATE_UP) {
      load_item<GATE_UP>(shared, arguments, item, factors, side, arguments.gate_up, turn);
    } else {
      load_item<DOWN>(shared, arguments, item, factors, side, arguments.down, turn);
    }
  }
}
