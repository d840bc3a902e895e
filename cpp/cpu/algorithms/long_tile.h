// Runs a register tile of any depth without losing float32's accuracy.
#pragma once

#include <algorithm>

#include "cpu/kernels/kernels.h"
#include "cpu/support/costs.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

// A few pieces, each added to the one before.
template <class Acc>
void multiply_in_pieces(void (*kernel)(const Tile<Acc>&), Tile<Acc> tile) {
  void* const result = tile.result;
  const int64_t depth = even_piece(tile.depth, kMaxSerialTerms, 2);  // as a halved tile needs
  for (int64_t left = tile.depth; left > 0; left -= depth) {
    tile.depth = std::min(left, depth);
    tile.result = left <= depth ? result : nullptr;
    kernel(tile);
    tile.steps += tile.depth;
    tile.b += tile.depth * tile.b_pitch;
    tile.resume = true;
  }
}

// Long sums go in pieces, and the pieces in rounds. `size` is the number of elements in tile.sums.
// A call that needs rounds must have one tile and one panel.
template <class Acc>
void multiply_in_rounds(void (*kernel)(const Tile<Acc>&), const Tile<Acc>& tile, int64_t size) {
  if (tile.depth <= kMaxPiecewiseTerms) return multiply_in_pieces(kernel, tile);

  if (!tile.resume) std::fill_n(tile.sums, size, Acc{0});
  Acc sums[kMaxTileBytes / sizeof(Acc)];
  Tile<Acc> round = tile;
  round.sums = sums;
  round.resume = false;
  round.result = nullptr;
  for (int64_t left = tile.depth; left > 0; left -= round.depth) {
    round.depth = std::min(left, kMaxPiecewiseTerms);
    multiply_in_pieces(kernel, round);
    round.steps += round.depth;
    round.b += round.depth * round.b_pitch;
    for (int64_t i = 0; i < size; ++i) tile.sums[i] += sums[i];
  }
  Tile<Acc> epilogue = tile;
  epilogue.depth = 0;
  epilogue.resume = true;
  kernel(epilogue);
}

template <class Acc>
void multiply_long(void (*kernel)(const Tile<Acc>&), const Tile<Acc>& tile, int64_t size) {
  tile.depth <= kMaxSerialTerms ? kernel(tile) : multiply_in_rounds(kernel, tile, size);
}

}  // namespace jaxconv::cpu
