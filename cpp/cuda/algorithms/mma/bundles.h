// How the mma halo kernels turn a thin layer into matrices that fill the tensor cores.
//
//   A bundle is several narrow groups, multiplied as one with a block-diagonal filter.
//   Its columns are (phase, target channel), over the taps that any phase has. Where they are still
//   few, neighbouring positions of a row become phases too.
//   Its depth is in chunks of 16 bytes: of one pixel's channels, or of a run of whole small pixels.
//
// All three put zeros into the filter.
#pragma once

#include <string_view>

#include "cuda/planning/halo.h"

namespace jaxconv::cuda {

struct Bundles {
  explicit Bundles(const Problem& problem);

  // For a problem that has a Geometry. It does not depend on the batch.
  static std::string_view refusal(const Problem& problem);

  // The filter as fragments of B: [bundle][column tile][step][pair of fragments][lane][4 words].
  JAXCONV_SHARED int tile_words() const { return steps.value * fragments * 64; }
  int64_t packed_bytes() const {
    return int64_t{4} * count.value * column_tiles.value * tile_words();
  }

  Geometry geometry;
  bool transposed;
  int groups;  // per bundle
  Divisor count;
  Divisor sources;  // channels per bundle
  Divisor targets;

  int run;                   // pixels per chunk
  Divisor chunks;            // per pixel
  Divisor taps[kTunedRank];  // along a row, these count runs
  Reach reaches[kTunedRank];
  int row_end;  // of the pixels that any window reads: the last position may lack some phases
  Window windows[kTunedRank];
  int depth_chunks;
  Divisor steps;  // of two chunks

  int columns;
  bool has_packs;  // whether the result has a thread's columns together, and aligned
  int pack;        // neighbouring columns that a lane holds
  int fragments;   // of 8 columns, per tile: 2, 4 or 8
  Divisor column_tiles;
};

// A block of those kernels. Its shared memory holds the source, a table of offsets into that, and
// the packed filter or, in wgrad, dy.
struct BundleLayout {
  BundleLayout(const Problem& problem, const Bundles& bundles, const HaloTile& tile);

  Halo halo;
  Staging source;
  Staging dy;
  Divisor units;
  Divisor slabs;  // of `units` bundles

  // A task of wgrad is a bundle and a band of the filter's rows.
  int band_fragments;
  Teams teams;

  int64_t other_start;  // in bytes
  int64_t table_start;
  int64_t totals_start;  // of a tail's sums, for each warp
  int64_t shared_bytes;
};

}  // namespace jaxconv::cuda
