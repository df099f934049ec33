// A multiplying thread's way through the stages of one part.
//
// Of a step, lane t of a quad takes the 32 weights that lie together from 32t on, and so share
// their scales. The tensor cores take them for other places of the depth, so the rows must be in
// that order too: value 32t + 8j + 4e + p of a step lies in place 32j + 8p + 2t + e.
// `_store_for_fragments` in dispatch.py and `store_activated` write them so.
#pragma once

#include "fp4/decoding.cuh"
#include "fp4/storing.cuh"

struct alignas(16) FourWords {
  Word words[4];
};

// A thread's weights for one step: four words of eight from each of its four rows.
struct Weights {
  FourWords stored[4];
  TwoScales scales[4];

  DEVICE void decode(Word (&pairs)[4][4], int word) const {
    UNROLLED for (int nth = 0; nth < 4; nth++) {
      const Word scale = scales[nth].of_half[word / 2];
      UNROLLED for (int place = 0; place < 4; place++) {
        pairs[nth][place] = decoded_pair(stored[nth].words[word], place, scale);
      }
    }
  }
};

// It counts its places in the rings up, since a division at every step would show.
struct Reader {
  Word stage, phase, window, in_window = 0;
  int of_weights[4], of_scales[4];

  DEVICE Reader(Kind kind, Word turn, Word first_window)
      : stage(turn % STAGES), phase(turn / STAGES % 2), window(first_window % STAGES) {
    UNROLLED for (int nth = 0; nth < 4; nth++) {
      const int row = weight_row(kind, nth), quarter = lane() % 4;
      of_weights[nth] = row * STEP_BYTES + quarter * 16;
      of_scales[nth] = row * WINDOW_BYTES + row * scales_in_a_row(kind) % 4;
      of_scales[nth] += quarter * SCALES_IN_A_STEP / 4;
    }
  }

  DEVICE Weights await_weights(Shared& shared) const {
    const Byte* stored = shared.stages[stage].weights[0];
    const Byte* scales = shared.windows[window][0] + in_window * SCALES_IN_A_STEP;
    shared.full[stage].wait(phase);
    Weights weights;
    UNROLLED for (int nth = 0; nth < 4; nth++) {
      weights.scales[nth] = TwoScales::at(scales + of_scales[nth]);
      weights.stored[nth] = *reinterpret_cast<const FourWords*>(stored + of_weights[nth]);
    }
    return weights;
  }

  DEVICE void release_and_advance(Shared& shared) {
    shared.release(stage);
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    phase ^= stage == 0;
    in_window = (in_window + 1) % STEPS_IN_A_WINDOW;
    window += in_window == 0;
    window = window == STAGES ? 0 : window;
  }
};
