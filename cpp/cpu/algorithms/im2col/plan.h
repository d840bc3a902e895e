// im2col's dgrad. Each pixel of dy times the filter gives one window's share of dx, as a row of an
// unfolded matrix, which is then added to a halo. The lanes are full however few channels x has.
//
// One thread owns a region of dx, and so computes every window that touches it.
#pragma once

#include <string>

#include "cpu/algorithms/gemm.h"
#include "cpu/support/correlation.h"

namespace jaxconv::cpu {

struct Col2im {
  static constexpr int64_t kMaxDepth = 256;  // channels of dy that are summed in one go

  Correlation forward;  // fprop's
  GemmTile gemm;
  Coordinates region{1, 1, 1, 1};
  int64_t unfolded_rows = 1;

  static Col2im cheapest(const Problem& problem, const Hardware& hardware);
  Work work(const Problem& problem) const;
  int64_t scratch_elements(const Problem& problem, int threads) const;
  int64_t items(Pass /*pass*/) const { return regions(); }
  std::string describe() const;

  int64_t columns() const { return forward.taps * forward.sources; }
  int64_t padded_columns() const { return round_up(columns(), gemm.lanes); }
  int64_t depth() const { return even_piece(forward.targets, kMaxDepth); }
  int64_t dy_pitch(int64_t element_bytes) const {
    return spread(round_up(depth(), gemm.lanes), element_bytes);
  }
  int64_t unfolded_pitch(int64_t element_bytes) const {
    return spread(padded_columns(), element_bytes);
  }
  Coordinates pixels() const { return forward.dims.each(&Dim::source); }
  int64_t regions() const { return volume(grid_of(pixels(), region)); }

  // A halo has room for the windows that overhang its region.
  Coordinates margins() const;
  Coordinates halo_extents() const;
};

}  // namespace jaxconv::cpu
