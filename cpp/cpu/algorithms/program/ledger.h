// Gathers the threads' partial sums and maxima over pixels, and joins them in an order that does
// not depend on which thread found which.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "core/program.h"
#include "cpu/support/parallel.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

// What a reduction over pixels starts from, and how it joins two of its parts.
struct Reduction {
  Op op;

  float start() const { return op == Op::kSumPixels ? 0 : -std::numeric_limits<float>::infinity(); }

  template <class T>
  T operator()(T a, T b) const {
    if (op == Op::kSumPixels) return a + b;
    return std::isnan(b) || (a == b && std::signbit(a)) ? b : std::max(a, b);
  }
};

// One thread's.
struct alignas(kLineBytes) Partials {
  struct Entry {
    int64_t piece;
    int64_t sample;
    Range columns;
    int64_t first;  // of `sums`, which then holds these columns for each reduction in turn
  };

  std::vector<Entry> entries;
  std::vector<float> sums;
};

class Ledger {
 public:
  // Without a program there is nothing to do, here or in a Runner. A thread may have made only one
  // ledger at a time, since the next reuses its memory.
  Ledger(const Program* program, const Pool& pool);

  const Program* program() const { return program_; }
  Partials* partials_of(const Share& share) const {
    return partials_.empty() ? nullptr : &partials_[share.thread()];
  }
  void close() const;  // writes the sums

 private:
  const Program* program_;
  const Pool& pool_;
  std::span<Partials> partials_;  // for each thread, if the program reduces pixels
};

}  // namespace jaxconv::cpu
