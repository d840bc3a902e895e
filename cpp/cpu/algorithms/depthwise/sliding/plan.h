// Depthwise layers, and groups that fit a vector, read in place. A tile is a few positions of a
// row, and sweeps over the channels, so memory is read and written almost in order.
//
// Along the row, the taps of a phase are evenly spaced. Positions with that same spacing share
// source pixels, and form a line. Taps that meet only padding are left out. Under the usual
// filters a tile takes two rows, which share most of their source rows.
#pragma once

#include <string>
#include <string_view>

#include "cpu/support/correlation.h"
#include "cpu/support/costs.h"

namespace jaxconv::cpu {

struct Sliding {
  Correlation correlation;
  int64_t lanes = 1;
  Coordinates region{1, 1, 1, 1};
  int64_t blocks = 1;  // even shares of the vectors of channels
  int64_t stack = 1;   // the most tiles of a line that one call of the kernel takes
  int lines = 1;       // the most that a tile takes
  int64_t splits = 1;  // wgrad: ranges of regions that are summed apart
  bool prefetches = false;
  bool has_half_vectors = false;
  bool has_four_rows = false;  // see Sweep

  static std::string_view refusal(const Problem& problem, const Hardware& hardware);
  static Sliding cheapest(const Problem& problem, const Hardware& hardware);
  Work work(const Problem& problem) const;
  int64_t scratch_elements(const Problem& problem, int threads) const;
  int64_t items(Pass pass) const { return blocks * (pass == Pass::kWgrad ? splits : regions()); }
  std::string describe() const;

  bool only_scales(const Problem& problem) const;
  int64_t tap_spacing() const;
  static int64_t height_for(int64_t positions, int lines = 1) {
    return std::max<int64_t>(positions, lines == 1 ? kMinSlidingRows : kMinTwoLineRows);
  }
  int64_t regions() const { return volume(grid_of(correlation.positions, region)); }
  int64_t turns() const { return correlation.sources; }
  int64_t channels() const { return correlation.groups * turns(); }
  int64_t vectors() const { return ceil_div(channels(), lanes); }
  // For tiles with four rows, a filter of one row is folded into four.
  bool is_one_row() const { return correlation.taps == correlation.dims.back().taps(); }
  int64_t row_taps() const {
    return ceil_div(correlation.dims.back().taps(), is_one_row() ? 4 : 1);
  }
  // The vectors of weights that each line then has.
  int64_t line_words() const {
    return ceil_div(ceil_div(correlation.taps, row_taps()) + lines - 1, 4) * row_taps();
  }
  int64_t turn_pitch() const {
    return (has_four_rows ? lines * line_words() + 1 : correlation.taps) * lanes;
  }
  int64_t filter_pitch() const { return turns() * turn_pitch(); }
  Range nth_block(int64_t n) const { return nth_share(n, blocks, vectors()); }
  // The elements of the filter in one block.
  int64_t block_size() const { return ceil_div(vectors(), blocks) * filter_pitch(); }

  // The last vector overlaps the one before, rather than overhang the channels.
  int64_t first_channel(int64_t vector) const {
    return std::min(vector * lanes, channels() - lanes);
  }
  bool blocks_overlap() const { return channels() % lanes != 0 && vectors() < 2 * blocks; }

 private:
  bool gains_from_four_rows(const Problem& problem, const Hardware& hardware) const;
  bool gains_from_two_lines(const Problem& problem, const Hardware& hardware) const;
  void choose_height(const Hardware& hardware);
  double lines_in_l1(const Problem& problem) const;
};

}  // namespace jaxconv::cpu
