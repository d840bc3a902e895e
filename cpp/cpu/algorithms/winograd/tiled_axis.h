// One axis of a Winograd tile, as a sum of short filters at stride 1.
//
// The taps that lie a stride apart make one such filter. If that needs too many points, it is cut
// again. Each of these *strands* has its own F(m, r), and their points stand side by side:
//
//   4 taps at stride 2, tile 4    taps 0, 2 and taps 1, 3    5 + 5 points for 16 products
//   7 taps at stride 1, tile 3    taps 0-3 and taps 4-6      6 + 5 points for 21 products
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/support/correlation.h"

namespace jaxconv::cpu {

struct Strand {
  int64_t taps;
  Comb source;  // in the tile's window
  Comb filter;
  Comb target;
  Comb points;
  bool adds;  // an earlier strand has the same target
};

// Needs at least as many taps as the stride, and no dilation beside a stride.
struct TiledAxis {
  Dim dim;
  int64_t tile;  // positions

  int64_t window() const {
    return (tile - 1) * dim.source_step() + in_window(dim.transposed ? 0 : dim.taps() - 1) + 1;
  }
  int64_t targets() const { return tile * dim.target_step(); }
  int64_t points() const {
    const int64_t stride = dim.axis.stride;
    const int64_t longer = dim.taps() % stride;
    const int64_t strands = longer * cuts(0) + (stride - longer) * cuts(stride - 1);
    return dim.taps() + strands * (tile - 1);
  }
  int64_t shortest_window() const { return dim.taps() / dim.target_step(); }  // of one output
  int64_t probes() const { return window() / shortest_window(); }
  int64_t longest_strand() const { return ceil_div(taps_from(0), cuts(0)); }

  // Which of the window's pixels a tap reads for the tile's first position.
  int64_t in_window(int64_t tap) const {
    return (dim.offset(tap) - dim.least_offset()) / dim.axis.dilation;
  }

  List<Strand> strands() const {
    const int64_t stride = dim.axis.stride;
    List<Strand> all;
    int64_t point = 0;
    for (int64_t residue = 0; residue < stride; ++residue) {
      for (int64_t cut = 0; cut < cuts(residue); ++cut) {
        const Range share = nth_share(cut, cuts(residue), taps_from(residue));
        // dgrad's later taps read earlier pixels.
        const int64_t tap = residue + stride * (dim.transposed ? share.end - 1 : share.begin);
        all.push_back({.taps = share.size(),
                       .source = {in_window(tap), dim.source_step(), window()},
                       .filter = {tap, dim.transposed ? -stride : stride, dim.taps()},
                       .target = {dim.phase(tap), dim.target_step(), targets()},
                       .points = {point, 1, points()},
                       .adds = cut > 0 || (residue > 0 && !dim.transposed)});
        point += tile + share.size() - 1;
      }
    }
    return all;
  }

 private:
  int64_t taps_from(int64_t residue) const {
    return ceil_div(dim.taps() - residue, dim.axis.stride);
  }
  int64_t cuts(int64_t residue) const {
    return ceil_div(taps_from(residue), kMaxWinogradPoints + 1 - tile);
  }
};

}  // namespace jaxconv::cpu
