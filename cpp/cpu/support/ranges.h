// Index arithmetic for cutting ranges and grids into pieces.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "core/problem.h"
#include "cpu/support/recycling.h"

namespace jaxconv::cpu {

// The batch counts as the first axis, with a kernel of 1.
inline constexpr int kAxes = kTunedRank + 1;
using Coordinates = std::array<int64_t, kAxes>;

inline int64_t volume(const Coordinates& extents) {
  return extents[0] * extents[1] * extents[2] * extents[3];
}

inline int64_t dot(const Coordinates& a, const Coordinates& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

inline Coordinates unravel(int64_t index, const Coordinates& extents) {
  Coordinates at{};
  for (int i = kAxes - 1; i >= 0; --i) {
    at[i] = index % extents[i];
    index /= extents[i];
  }
  return at;
}

inline Coordinates row_major_pitches(const Coordinates& extents, int64_t innermost) {
  Coordinates pitches{};
  for (int i = kAxes - 1; i >= 0; --i) {
    pitches[i] = innermost;
    innermost *= extents[i];
  }
  return pitches;
}

// Visits in row-major order.
template <class Visit>
void for_each_point(const Coordinates& extents, const Visit& visit) {
  Coordinates at{};
  for (at[0] = 0; at[0] < extents[0]; ++at[0]) {
    for (at[1] = 0; at[1] < extents[1]; ++at[1]) {
      for (at[2] = 0; at[2] < extents[2]; ++at[2]) {
        for (at[3] = 0; at[3] < extents[3]; ++at[3]) visit(at);
      }
    }
  }
}

// Visits the first point of each row along the last axis.
template <class Visit>
void for_each_row(Coordinates extents, const Visit& visit) {
  extents.back() = 1;
  for_each_point(extents, visit);
}

inline std::string to_string(const Coordinates& extents) {
  std::string text = std::to_string(extents[0]);
  for (int i = 1; i < kAxes; ++i) text += "x" + std::to_string(extents[i]);
  return text;
}

inline constexpr int64_t kLineBytes = 64;

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

inline Range nth_piece(int64_t n, int64_t piece, int64_t total) {
  return {n * piece, std::min(total, (n + 1) * piece)};
}

struct Region {
  Coordinates origin;
  Coordinates extents;
};

inline Coordinates grid_of(const Coordinates& whole, const Coordinates& region) {
  Coordinates grid{};
  for (int i = 0; i < kAxes; ++i) grid[i] = ceil_div(whole[i], region[i]);
  return grid;
}

inline Region nth_region(int64_t n, const Coordinates& region, const Coordinates& whole) {
  const Coordinates at = unravel(n, grid_of(whole, region));
  Region nth{};
  for (int i = 0; i < kAxes; ++i) {
    const Range range = nth_piece(at[i], region[i], whole[i]);
    nth.origin[i] = range.begin;
    nth.extents[i] = range.size();
  }
  return nth;
}

inline List<int64_t> multiples_of(int64_t pitch, int64_t count) {
  List<int64_t> multiples(count);
  for (int64_t i = 0; i < count; ++i) multiples[i] = i * pitch;
  return multiples;
}

// Shares differ in size by at most one.
inline Range nth_share(int64_t n, int64_t shares, int64_t total) {
  const auto start = [&](int64_t i) { return i * (total / shares) + std::min(i, total % shares); };
  return {start(n), start(n + 1)};
}

// The size of the fewest equal pieces of about `most` or less that cover `total`.
inline int64_t even_piece(int64_t total, int64_t most, int64_t multiple = 1) {
  const int64_t pieces = ceil_div(total, std::max(most, multiple));
  return std::min(total, round_up(ceil_div(total, pieces), multiple));
}

// A pitch of an odd number of cache lines spreads consecutive rows over all of L1's sets.
inline int64_t spread(int64_t pitch, int64_t element_bytes) {
  const int64_t line = kLineBytes / element_bytes;
  return pitch % (2 * line) == 0 ? pitch + line : pitch;
}

// Shrinks a region of `whole` along the axis where that adds the least overhead, the outermost
// among equals. overhead(axis, extent) is the work per position along one axis.
template <class Overhead, class Predicate>
void shrink_while(Coordinates& region, const Coordinates& whole, const Overhead& overhead,
                  const Predicate& too_large) {
  while (volume(region) > 1 && too_large()) {
    int best_axis = 0;
    int64_t best_extent = 0;
    double least_loss = 0;
    for (int i = 0; i < kAxes; ++i) {
      if (region[i] == 1) continue;
      const int64_t next = even_piece(whole[i], region[i] * 3 / 4);
      const double loss = (overhead(i, next) / overhead(i, region[i]) - 1) /
                          (static_cast<double>(region[i]) / static_cast<double>(next) - 1);
      if (best_extent > 0 && loss >= least_loss) continue;
      best_axis = i;
      best_extent = next;
      least_loss = loss;
    }
    region[best_axis] = best_extent;
  }
}

}  // namespace jaxconv::cpu
