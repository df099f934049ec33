// Two groups of four warps, each with all of an item's rows and half of its weights.
//
// The weights are the left operand, which the tensor cores take from registers. With few rows,
// decoding them is the limit, and each warp multiplies by itself: waiting for its group would cost
// it up to 40% more. With many rows the tensor cores are the limit, and only groups get their best.
#pragma once

#include "fp4/reading.cuh"
#include "fp4/storing.cuh"
#include "fp4/tensor_cores.cuh"

constexpr bool BY_WARP = TILE_ROWS <= 32;
constexpr int FEWEST_ROWS = BY_WARP ? 8 : ROW_UNIT;

// Where a word's 32 of the depth start, in the first row of a stage.
DEVICE constexpr int offset_of(int word) {
  return word / 2 * sizeof Stage::rows[0] + word % 2 * 64;
}

template <int ROWS>
DEVICE void accumulate_by_warp(Sums (&sums)[2], Shared& shared, Kind kind, Reader reader) {
  const Word swizzled = lane() % 8 * 128 + (lane() / 8 ^ lane() % 8) * 16;
  NOT_UNROLLED for (int step = 0; step < steps_of(kind); step++) {
    const Word rows = address_of(shared.stages[reader.stage].rows);
    const Weights weights = reader.await_weights(shared);
    UNROLLED for (int word = 0; word < 4; word++) {
      Word pairs[4][4], inputs[ROWS / 8][4];
      UNROLLED for (int eight = 0; eight < ROWS / 8; eight++) {
        const Word in_eight = swizzled ^ offset_of(word % 2);
        load_matrices(inputs[eight], rows + offset_of(word & 2) + eight * 8 * 128 + in_eight);
      }
      weights.decode(pairs, word);
      UNROLLED for (int place = 0; place < 4; place += 2) {
        UNROLLED for (int eight = 0; eight < ROWS / 8; eight++) {
          add_product(sums[0], eight, pairs[0] + place, pairs[1] + place, inputs[eight] + place);
          add_product(sums[1], eight, pairs[2] + place, pairs[3] + place, inputs[eight] + place);
        }
      }
    }
    __syncwarp();
    reader.release_and_advance(shared);
  }
}

// The groups start their steps in turn, so that one has products under way while the other reads.
DEVICE void await_start(int group) {
  if (!BY_WARP) sync_at(FIRST_FREE_BARRIER + group, 256);
}
DEVICE void let_other_start(int group) {
  if (!BY_WARP) arrive_at(FIRST_FREE_BARRIER + 1 - group, 256);
}

// A word is decoded while the last is multiplied. Doing so across steps too is no faster, and
// ptxas 13.0 then reuses registers that the tensor cores have yet to read. A test looks for that.
template <int ROWS>
DEVICE void accumulate_by_group(Sums (&sums)[2], Shared& shared, Kind kind, Reader reader,
                                int group) {
  NOT_UNROLLED for (int step = 0; step < steps_of(kind); step++) {
    const Word rows = operand_at(shared.stages[reader.stage].rows);
    const Weights weights = reader.await_weights(shared);
    if (kind == GATE_UP) fence_shared_memory();
    UNROLLED for (int word = 0; word < 4; word++) {
      Word pairs[4][4];
      weights.decode(pairs, word);
      UNROLLED for (int n = 0; n < 16; n++) {
        asm volatile("" : "+r"(pairs[n / 4][n % 4]));  // Not later, between the products.
      }
      if (word == 0) await_start(group);
      begin_products();
      UNROLLED for (int place = 0; place < 4; place += 2) {
        const Word from = rows + (offset_of(word) + place * 16) / OPERAND_UNIT;
        add_product<ROWS>(sums[0], pairs[0] + place, pairs[1] + place, from);
        add_product<ROWS>(sums[1], pairs[2] + place, pairs[3] + place, from);
      }
      commit_products();
      if (word < 3) wait_for_all_but_the_last_commit();
    }
    let_other_start(group);
    wait_for_products(sums);
    reader.release_and_advance(shared);
  }
}

// Takes the narrowest loop that has room for `rows`.
template <int ROWS = FEWEST_ROWS>
DEVICE void accumulate(int rows, Sums (&sums)[2], Shared& shared, Kind kind, const Reader& reader,
                       int group) {
  if (ROWS < TILE_ROWS && rows > ROWS) {
    if constexpr (ROWS < TILE_ROWS) {
      accumulate<ROWS + FEWEST_ROWS>(rows, sums, shared, kind, reader, group);
    }
  } else if constexpr (BY_WARP) {
    accumulate_by_warp<ROWS>(sums, shared, kind, reader);
  } else {
    accumulate_by_group<ROWS>(sums, shared, kind, reader, group);
  }
}

// For a group whose block lies past the matrix's edge.
DEVICE void sit_out(Shared& shared, Word turn, int group) {
  NOT_UNROLLED for (int step = 0; step < steps_of(DOWN); step++) {
    await_start(group);
    let_other_start(group);
    shared.let_pass(turn + step, turn + step + 1);
  }
}

DEVICE void multiply(Shared& shared, const Arguments& arguments, int group) {
  if (group == 1) let_other_start(group);
  for (Word items = 0, turn = 0, window = 0;; items++) {
    const Item& item = shared.await_item(items);
    const Kind kind = Kind(uniform(item.kind));
    if (kind == END) break;
    const int rows = uniform(item.rows), first_part = uniform(item.first_part);
    NOT_UNROLLED for (int part = first_part; part < end_of_parts(kind, first_part); part++) {
      if (kind == DOWN && block_of(DOWN, part, group) >= HIDDEN_BLOCKS) {
        sit_out(shared, turn, group);
      } else {
        const Factors factors(kind, item.expert, part, arguments);
        Sums sums[2] = {};
        accumulate(rows, sums, shared, kind, Reader(kind, turn, window), group);
        if (kind == GATE_UP) {
          store_activated(sums, factors, item, rows, part, arguments);
        } else {
          store_results(sums, factors, item, rows, part, arguments);
        }
      }
      turn += steps_of(kind);
      window += (steps_of(kind) + STEPS_IN_A_WINDOW - 1) / STEPS_IN_A_WINDOW;
    }
    note_stored(items);
  }
  if (group == 0) await_start(group);  // No arrival may be left over.
}
