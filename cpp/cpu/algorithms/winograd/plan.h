// Winograd's algorithm, for filters whose windows overlap.
//
// A tile of the target and its window of the source are transformed to points. At each point the
// sum over channels is then one matrix product, whose result is transformed back.
//
//   batch  tiles that are transformed together, as the rows of those products
//   slice  source channels that are summed in one go
//   block  target channels that are stored together
//
// The threads share whichever is smaller in transformed form: the filter, or a batch of tiles. Each
// transforms its part of the other on the fly, so the larger one never leaves its caches. Where
// the shared one is a small part of the work, each thread transforms its own duplicate. That costs
// less than waiting for the other threads and reading from their caches.
#pragma once

#include <string>
#include <string_view>

#include "cpu/algorithms/gemm.h"
#include "cpu/algorithms/winograd/tiled_axis.h"
#include "cpu/support/correlation.h"
#include "cpu/support/costs.h"

namespace jaxconv::cpu {

struct Winograd {
  // The transforms magnify rounding errors about tenfold, so sums in registers stay this short.
  static constexpr int64_t kMaxDepth = 128;

  Correlation correlation;
  Coordinates tile{1, 1, 1, 1};  // positions along each axis; 1 for plain sums along it
  int64_t points = 1;            // of a tile
  GemmTile gemm;
  int fma_cost = 1;  // see Hardware
  int64_t batch = 1;
  int64_t slice = 1;
  int64_t block = 1;
  bool shares_tiles = false;
  bool duplicates = false;
  int64_t readers = 1;  // the threads that are expected to transform each batch, for their blocks
  int64_t splits = 1;   // wgrad, unless it shares tiles: ranges of batches that are summed apart

  static std::string_view refusal(const Problem& problem);
  // A tile has one position along a causal axis, if that leaves it another axis to gain from.
  static bool stays_causal(const Problem& problem);
  static Winograd cheapest(const Problem& problem, const Hardware& hardware);
  Work work(const Problem& problem) const;
  int64_t scratch_elements(const Problem& problem, int threads) const;
  int64_t items(Pass pass) const {
    if (pass == Pass::kWgrad) return shares_tiles ? slices() * blocks() : splits;
    return shares_tiles ? blocks() : batches() * blocks();
  }
  // A piece of the transformed filter is a slice of a block. Its weighting follows its points.
  int64_t piece_size(int64_t element_bytes) const;
  int64_t filter_size(int64_t bytes) const { return slices() * blocks() * piece_size(bytes); }
  // Of the notes on one tile's channels: a row for the whole tile, and one for each probe.
  int64_t sizes_pitch() const { return round_up(correlation.sources, gemm.lanes); }
  int64_t sizes_per_tile() const { return (1 + volume(each(&TiledAxis::probes))) * sizes_pitch(); }
  std::string describe() const;

  TiledAxis axis(int i) const { return {correlation.dims[i], tile[i]}; }
  Coordinates each(int64_t (TiledAxis::*property)() const) const {
    Coordinates values{};
    for (int i = 0; i < kAxes; ++i) values[i] = (axis(i).*property)();
    return values;
  }

  // Under dilation d, a tile takes every d-th position, and d tiles interleave.
  Coordinates tile_grid() const;
  int64_t tiles() const { return volume(tile_grid()); }

  int64_t batches() const { return ceil_div(tiles(), batch); }
  int64_t slices() const { return ceil_div(correlation.sources, slice); }
  int64_t blocks() const { return ceil_div(correlation.targets, block); }
  // Those of one batch, or a few fewer.
  int64_t products() const {
    return points * slices() * ceil_div(correlation.targets, gemm.panel());
  }
  Range nth_batch(int64_t n) const { return nth_share(n, batches(), tiles()); }
  Range nth_slice(int64_t n) const { return nth_piece(n, slice, correlation.sources); }
  Range nth_block(int64_t n) const { return nth_piece(n, block, correlation.targets); }
};

// Transformed rows, laid out as [part][point][row][channel]. A part is a slice or a block.
struct Points {
  Points(const Winograd& plan, int64_t rows, int64_t part_channels, int64_t element_bytes)
      : channels(part_channels),
        row_pitch(spread(round_up(channels, plan.gemm.lanes), element_bytes)),
        point_pitch(spread(round_up(rows * row_pitch, kLineBytes / element_bytes), element_bytes)),
        part_pitch(plan.points * point_pitch) {}

  int64_t offset(int64_t part, int64_t point, int64_t row = 0) const {
    return part * part_pitch + point * point_pitch + row * row_pitch;
  }

  int64_t channels;
  int64_t row_pitch;
  int64_t point_pitch;
  int64_t part_pitch;
};

}  // namespace jaxconv::cpu
