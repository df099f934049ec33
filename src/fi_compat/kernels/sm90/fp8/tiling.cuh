// Cuts an expert's work into items, for clusters of two blocks. The two go through the same items
// in step, so that they can share a load.
#pragma once

#include "sizes.cuh"

// This many wide tiles go through the weights together, so that both stay in L2.
constexpr int BAND = 8;

// An expert's rows, as a cluster takes them. In a wide tile each block has its own 128 rows, and
// they share the weights. The last 128 rows or fewer are a narrow tile, and each has its own part.
struct Tiling {
  int rows, wide, narrow, across;

  DEVICE Tiling(Kind kind, int rows)
      : rows(rows),
        wide((rows + 127) / 256),
        narrow(rows > 256 * wide),
        across(items_across(kind)) {}

  DEVICE int items() const { return wide * across + narrow * ((across + 1) / 2); }

  // Within a band, each two columns take the wide tiles, then the narrow one, then the wide again.
  DEVICE Share share_of(int index) const {
    const int top = min(index / (BAND * across), max(wide - 1, 0) / BAND) * BAND;
    const int wide_here = min(wide - top, BAND), narrow_here = top + wide_here == wide ? narrow : 0;
    const int in_two_columns = 2 * wide_here + narrow_here;
    index -= top * across;
    int column = index / in_two_columns * 2, tile = index % in_two_columns;
    if (narrow_here && tile == wide_here) {
      return share((top + tile) * 256, column + rank_in_cluster(), false);
    }
    if (tile >= wide_here) {
      column += 1;
      tile -= wide_here + narrow_here;
    }
    return share((top + tile) * 256 + 128 * rank_in_cluster(), column, true);
  }

  DEVICE Share share(int first_slot, int column, bool is_wide) const {
    const int rows_here = column < across ? min(rows - first_slot, 128) : 0;
    return {first_slot, rows_here, column, is_wide, wide + narrow == 1};
  }
};
