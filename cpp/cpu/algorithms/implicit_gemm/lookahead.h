// The part of w that a thread will need next, as cache lines for its tiles to fetch meanwhile.
//
// At a small batch each weight serves few positions, and comes from main memory. Fetching it then
// takes about as long as multiplying, so the two must overlap.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/kernels/kernels.h"
#include "cpu/support/correlation.h"

namespace jaxconv::cpu {

class Lookahead {
 public:
  Lookahead(const Call& call, const Correlation& correlation)
      : correlation_(correlation),
        w_(static_cast<const char*>(call.b)),
        element_bytes_(bytes_of(call.problem.type)) {}

  void clear() { count_ = taken_ = 0; }

  // `columns` count over all groups.
  void add(int64_t tap, Range sources, Range columns) {
    const bool sources_last = correlation_.sources_last;
    const int64_t span = sources.size() * correlation_.source_pitch;
    const int64_t first = correlation_.filter_offset(tap) +
                          correlation_.column_offset(columns.begin) +
                          sources.begin * correlation_.source_pitch;
    const int64_t rows = sources_last ? std::min(columns.size(), correlation_.targets)
                                      : span / correlation_.row_pitch;
    const int64_t row_lines =
        ceil_div((sources_last ? span : columns.size()) * element_bytes_, kLineBytes);
    lines_.resize(std::max<int64_t>(std::ssize(lines_), count_ + rows * row_lines));
    const char** next = &lines_[count_];
    for (int64_t row = 0; row < rows; ++row) {
      const char* start = w_ + (first + row * correlation_.row_pitch) * element_bytes_;
      for (int64_t line = 0; line < row_lines; ++line) *next++ = start + line * kLineBytes;
    }
    count_ += rows * row_lines;
  }

  // Of weights that are packed already.
  template <class Acc>
  void add(std::span<const Acc> weights) {
    const auto* start = reinterpret_cast<const char*>(weights.data());
    const int64_t lines = ceil_div(static_cast<int64_t>(weights.size_bytes()), kLineBytes);
    lines_.resize(std::max<int64_t>(std::ssize(lines_), count_ + lines));
    for (int64_t line = 0; line < lines; ++line) lines_[count_++] = start + line * kLineBytes;
  }

  // Over this many steps of the tiles' loops.
  void spread_over(int64_t steps) {
    period_ = std::max<int64_t>(1, steps / std::max<int64_t>(count_, 1));
  }

  // The share of that many tiles.
  Prefetches take(int64_t steps, int64_t tiles) {
    if (taken_ == count_) return {};
    const int64_t count = std::min(tiles * ceil_div(steps, period_), count_ - taken_);
    taken_ += count;
    return {&lines_[taken_ - count], count, period_};
  }

 private:
  const Correlation& correlation_;
  const char* w_;
  int64_t element_bytes_;
  List<const char*> lines_;
  int64_t count_ = 0;
  int64_t taken_ = 0;
  int64_t period_ = 1;
};

}  // namespace jaxconv::cpu
