// The memory that a thread will need next, in pieces for its tiles to fetch meanwhile.
//
// At a small batch each weight serves few positions, and in a short sum each pixel serves few
// products. Fetching them from main memory then takes about as long as multiplying, so the two must
// overlap. Many prefetches in a row would stall the core as the loads do.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/kernels/kernels.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

class Lookahead {
 public:
  void clear() { count_ = taken_ = 0; }

  // That many rows of `array`, from element `first` on.
  struct Rows {
    const void* array;
    int64_t element_bytes;
    int64_t first;
    int64_t length;
    int64_t count = 1;
    int64_t pitch = 0;
  };

  void add(Rows rows) {
    if (rows.pitch == rows.length) rows.length *= std::exchange(rows.count, 1);
    const int64_t in_a_row = ceil_div(rows.length * rows.element_bytes, kPrefetchBytes);
    const int64_t end = count_ + rows.count * in_a_row;
    pieces_.resize(std::max<int64_t>(std::ssize(pieces_), end));
    const char** next = pieces_.data() + std::exchange(count_, end);
    for (int64_t row = 0; row < rows.count; ++row) {
      const char* const start = static_cast<const char*>(rows.array) +
                                (rows.first + row * rows.pitch) * rows.element_bytes;
      for (int64_t n = 0; n < in_a_row; ++n) *next++ = start + n * kPrefetchBytes;
    }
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
  List<const char*> pieces_;
  int64_t count_ = 0;
  int64_t taken_ = 0;
  int64_t period_ = 1;
};

}  // namespace jaxconv::cpu
