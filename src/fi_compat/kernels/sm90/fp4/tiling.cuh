// Cuts an expert's work into items. Each block works alone: L2 keeps up without shared loads.
#pragma once

#include "sizes.cuh"

// The tensor cores take any multiple of this many rows, up to TILE_ROWS.
constexpr int ROW_UNIT = 16;
// This many tiles go through the weights together, so that both stay in L2.
constexpr int BAND = 8;

// Each tile decodes the weights anew, which only enough rows can hide. So all get about as many.
struct Tiling {
  int rows, across;

  DEVICE Tiling(Kind kind, int rows) : rows(rows), across(items_across(kind)) {}

  DEVICE int tiles() const { return (rows + TILE_ROWS - 1) / TILE_ROWS; }
  DEVICE int items() const { return tiles() * across; }

  DEVICE int first_slot_of(int tile) const {
    const int units = (rows + ROW_UNIT - 1) / ROW_UNIT;
    return min((tile * (units / tiles()) + min(tile, units % tiles())) * ROW_UNIT, rows);
  }

  DEVICE Share share_of(int index) const {
    const int top = index / (BAND * across) * BAND, in_band = min(tiles() - top, BAND);
    index -= top * across;
    const int tile = top + index % in_band, first_slot = first_slot_of(tile);
    return {first_slot, first_slot_of(tile + 1) - first_slot, index / in_band};
  }
};

DEVICE int end_of_parts(Kind kind, int first_part) {
  return min(first_part + rounds_of(kind), parts_of(kind));
}
