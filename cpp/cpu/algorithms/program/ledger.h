// Gathers the threads' partial sums and maxima over pixels, and joins them in an order that does
// not depend on which thread found which.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <mutex>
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
struct Partials {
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
  // Without a program there is nothing to do, here or in a Runner.
  explicit Ledger(const Program* program) : program_(program) {}

  const Program* program() const { return program_; }
  void hand_in(Partials partials);
  void close(const Pool& pool) const;  // writes the sums

 private:
  const Program* program_;
  std::mutex mutex_;
  std::vector<Partials> partials_;
};

}  // namespace jaxconv::cpu
