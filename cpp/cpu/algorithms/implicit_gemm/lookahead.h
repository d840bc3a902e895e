// The part of w that a thread will need next, as pieces for its tiles to fetch meanwhile.
//
// At a small batch each weight serves few positions, and comes from main memory. Fetching it then
// takes about as long as multiplying, so the two must overlap.
#pragma once

#include <algorithm>
#include <span>
#include <utility>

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
    const int64_t row_bytes = (sources_last ? span : columns.size()) * element_bytes_;
    add(w_ + first * element_bytes_, row_bytes, rows, correlation_.row_pitch * element_bytes_);
  }

  // Of weights that are packed already.
  template <class Acc>
  void add(std::span<const Acc> weights) {
    add(reinterpret_cast<const char*>(weights.data()), std::ssize(std::as_bytes(weights)), 1, 0);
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
    return {&pieces_[taken_ - count], count, period_};
  }

 private:
  void add(const char* start, int64_t row_bytes, int64_t rows, int64_t pitch) {
    const int64_t in_a_row = ceil_div(row_bytes, kPrefetchBytes);
    pieces_.resize(std::max(std::ssize(pieces_), count_ + rows * in_a_row));
    const char** next = pieces_.data() + std::exchange(count_, count_ + rows * in_a_row);
    for (int64_t row = 0; row < rows; ++row, start += pitch) {
      for (int64_t n = 0; n < in_a_row; ++n) *next++ = start + n * kPrefetchBytes;
    }
  }

  const Correlation& correlation_;
  const char* w_;
  int64_t element_bytes_;
  List<const char*> pieces_;
  int64_t count_ = 0;
  int64_t taken_ = 0;
  int64_t period_ = 1;
};

}  // namespace jaxconv::cpu
