// Fills the ring of stages. Each of two warps has a side: one block of weights with its scales,
// and half of the rows' bytes. Rows are padded with zeros to whole steps.
#pragma once

#include "state.cuh"

// Eight lanes copy a row. Of every eight rows, each side has four.
struct Gatherer {
  static constexpr int PITCH = HIDDEN_BLOCKS * 256;
  Word tokens[TILE_ROWS / 8];
  int row;

  DEVICE Gatherer(const Item& item, int side) : row(4 * side + lane() / 8) {
    UNROLLED for (int n = 0; n < TILE_ROWS / 8; n++) {
      tokens[n] = Word(item.pairs[8 * n + row]) / TOP_K;
    }
  }

  // In the swizzled layout, piece p of row r lies in place p ^ r % 8.
  DEVICE void copy(Stage& stage, const Byte* x, int step, int rows) const {
    const int piece = lane() % 8;
    const Word in_first_rows = address_of(stage.rows) + row * 128 + (piece ^ row) * 16;
    UNROLLED for (int n = 0; n < TILE_ROWS / 8; n++) {
      if (8 * n >= rows) return;
      const Byte* from = x + step * 256 + piece * 16 + Long(tokens[n]) * PITCH;
      copy_16_bytes(in_first_rows + n * 8 * 128, from);
      copy_16_bytes(in_first_rows + n * 8 * 128 + sizeof stage.rows[0], from + 128);
    }
  }
};

// Past a row's end lie the next one's scales, which then meet only zeros.
template <Kind KIND>
DEVICE void copy_windows(Byte* to, const Byte* of_matrix, int block, int step) {
  constexpr int PITCH = scales_in_a_row(KIND), END = columns_of(KIND) * PITCH;
  const int first = 128 * block * PITCH + step * SCALES_IN_A_STEP;
  const auto copy_word_of_every = [&](int apart, int first_row, int word) {
    int at = first + (first_row * PITCH & ~3) + 4 * word;
    asm volatile("" : "+r"(at));  // Or each row's offset would get a register, which spills.
    const Word place = address_of(to) + first_row * WINDOW_BYTES + 4 * word;
    const Byte* from = of_matrix + at;
    UNROLLED for (int row = 0; row < 128; row += apart) {
      copy_word_or_zero(place + row * WINDOW_BYTES, from + row * PITCH, at < END - row * PITCH);
    }
  };
  copy_word_of_every(8, lane() / 4, lane() % 4);
  if (PITCH % 4 != 0) copy_word_of_every(32, lane(), 4);
}

template <Kind KIND>
DEVICE void load_item(Shared& shared, const Arguments& arguments, const Item& item, int side,
                      Word& turn, Word& window) {
  constexpr int STEPS = steps_of(KIND);
  const int rows = uniform(item.rows), first_row = uniform(item.first_row);
  const int first_part = uniform(item.first_part), end = end_of_parts(KIND, first_part);
  const int matrix = matrix_of(KIND, uniform(item.expert), side);
  const int boxes = KIND == DOWN ? (rows + ROW_UNIT - 1) / ROW_UNIT : 0;
  // A step takes half of a line in L2. Told to evict it first, L2 would often drop the other half
  // before the next step, which costs an H100 up to 10%.
  const Long policy = evict_normally();
  const Word turn_to_claim = turn + max((end - first_part) * STEPS - STEPS_TO_CLAIM, 0);
  const WeightMap& weights = KIND == GATE_UP ? arguments.gate_up : arguments.down;
  const Byte* scales = (KIND == GATE_UP ? arguments.gate_up_groups : arguments.down_groups) +
                       Long(matrix) * columns_of(KIND) * scales_in_a_row(KIND);
  const Gatherer gatherer(item, side);
  if (KIND == DOWN) fence_global_memory();

  NOT_UNROLLED for (int part = first_part; part < end; part++) {
    const int block = block_of(KIND, part, side);
    NOT_UNROLLED for (int step = 0; step < STEPS; step++, turn++) {
      if (turn == turn_to_claim && lane() == 0) shared.wanted.arrive();
      Stage& stage = shared.stages[turn % STAGES];
      Barrier& full = shared.full[turn % STAGES];
      shared.empty[turn % STAGES].wait(turn / STAGES - 1);
      if (is_elected_lane()) {
        full.arrive_expecting(sizeof stage.weights[0] + boxes * ROW_UNIT * 128);
        weights.copy(stage.weights[side], matrix, block, step, full, policy);
        NOT_UNROLLED for (int row = 0; row < boxes * ROW_UNIT; row += ROW_UNIT) {
          Byte* to = stage.rows[side] + row * 128;
          arguments.h_map.copy(to, first_row + row, step * 256 + side * 128, full);
        }
      }
      if (step % STEPS_IN_A_WINDOW == 0) {
        copy_windows<KIND>(shared.windows[window++ % STAGES][side], scales, block, step);
      }
      if (KIND == GATE_UP) gatherer.copy(stage, arguments.x, step, rows);
      full.arrive_when_copied();
    }
  }
}

DEVICE void load(Shared& shared, const Arguments& arguments, int side) {
  for (Word items = 0, turn = 0, window = 0;; items++) {
    const Item& item = shared.await_item(items);
    const int kind = uniform(item.kind);
    if (kind == END) return;
    if (kind == GATE_UP) {
      load_item<GATE_UP>(shared, arguments, item, side, turn, window);
    } else {
      load_item<DOWN>(shared, arguments, item, side, turn, window);
    }
  }
}
