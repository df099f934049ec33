// Two groups of four warps, each with all of an item's rows and half of its weights.
//
// The weights are the left operand, which the tensor cores take from registers. A warp decodes the
// next 32 of the depth while the last are multiplied.
//
// Of a step, lane t of a quad takes the 32 weights that lie together from 32t on, and so share
// their scales. The tensor cores take them for other places of the depth, so the rows must be in
// that order too: value 32t + 8j + 4e + p of a step lies in place 32j + 8p + 2t + e.
// `_store_for_fragments` in dispatch.py and `store_activated` write them so.
#pragma once

#include "fp4/decoding.cuh"
#include "fp4/storing.cuh"
#include "fp4/tensor_cores.cuh"

struct alignas(16) FourWords {
  Word words[4];
};

template <int ROWS>
DEVICE void accumulate(Sums (&sums)[2], Shared& shared, Kind kind, Word turn, Word window) {
  int in_stage[4], in_window[4];
  UNROLLED for (int nth = 0; nth < 4; nth++) {
    const int row = weight_row(kind, nth), quarter = lane() % 4;
    in_stage[nth] = row * STEP_BYTES + quarter * 16;
    in_window[nth] = row * WINDOW_BYTES + row * scales_in_a_row(kind) % 4;
    in_window[nth] += quarter * SCALES_IN_A_STEP / 4;
  }

  NOT_UNROLLED for (Word step = 0; step < steps_of(kind); step++, turn++) {
    const Stage& stage = shared.stages[turn % STAGES];
    const Byte* windows = shared.windows[(window + step / STEPS_IN_A_WINDOW) % STAGES][0] +
                          step % STEPS_IN_A_WINDOW * SCALES_IN_A_STEP;
    const Word rows = operand_at(stage.rows);
    shared.full[turn % STAGES].wait(turn / STAGES);
    if (kind == GATE_UP) fence_shared_memory();
    FourWords stored[4];
    TwoScales scales[4];
    UNROLLED for (int nth = 0; nth < 4; nth++) {
      stored[nth] = *reinterpret_cast<const FourWords*>(stage.weights[0] + in_stage[nth]);
      scales[nth] = TwoScales::at(windows + in_window[nth]);
    }

    UNROLLED for (int word = 0; word < 4; word++) {
      Word pairs[4][4];
      UNROLLED for (int nth = 0; nth < 4; nth++) {
        UNROLLED for (int place = 0; place < 4; place++) {
          Word& pair = pairs[nth][place];
          pair = decoded_pair(stored[nth].words[word], place, scales[nth].of_half[word / 2]);
          asm volatile("" : "+r"(pair));  // Not later, between the products.
        }
      }
      begin_products();
      UNROLLED for (int place = 0; place < 4; place += 2) {
        const int bytes = word / 2 * sizeof stage.rows[0] + word % 2 * 64 + place * 16;
        add_product<ROWS>(sums[0], pairs[0] + place, pairs[1] + place, rows + bytes / OPERAND_UNIT);
        add_product<ROWS>(sums[1], pairs[2] + place, pairs[3] + place, rows + bytes / OPERAND_UNIT);
      }
      commit_products();
      if (word < 3) wait_for_all_but_the_last_commit();
    }
    wait_for_products(sums);
    shared.release(turn % STAGES);
  }
}

// Takes the narrowest instruction that has room for `rows`.
template <int ROWS = ROW_UNIT>
DEVICE void accumulate_rows(int rows, Sums (&sums)[2], Shared& shared, Kind kind, Word turn,
                            Word window) {
  if (ROWS == TILE_ROWS || rows <= ROWS) {
    accumulate<ROWS>(sums, shared, kind, turn, window);
  } else if constexpr (ROWS < TILE_ROWS) {
    accumulate_rows<ROWS + ROW_UNIT>(rows, sums, shared, kind, turn, window);
  }
}

DEVICE void multiply(Shared& shared, const Arguments& arguments, int group) {
  for (Word items = 0, turn = 0, window = 0;; items++) {
    const Item& item = shared.await_item(items);
    const Kind kind = Kind(uniform(item.kind));
    if (kind == END) return;
    const int rows = uniform(item.rows), first_part = uniform(item.first_part);
    NOT_UNROLLED for (int part = first_part; part < end_of_parts(kind, first_part); part++) {
      if (kind == DOWN && block_of(DOWN, part, group) >= HIDDEN_BLOCKS) {
        shared.let_pass(turn, turn + steps_of(kind));
      } else {
        const Factors factors(kind, item.expert, part, arguments);
        Sums sums[2] = {};
        accumulate_rows(rows, sums, shared, kind, turn, window);
        if (kind == GATE_UP) {
          store_activated(sums, factors, item, rows, part, arguments);
        } else {
          store_results(sums, factors, item, rows, part, arguments);
        }
      }
      turn += steps_of(kind);
      window += (steps_of(kind) + STEPS_IN_A_WINDOW - 1) / STEPS_IN_A_WINDOW;
    }
    __syncwarp();
    if (lane() == 0) shared.stored[items % SLOTS].arrive();
  }
}
