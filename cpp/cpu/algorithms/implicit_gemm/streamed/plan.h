// fprop and wgrad of so few positions that moving the filter is all the work, as in a classifier's
// last layer. Nothing is packed: the filter's rows are read, or written, once and in order.
//
// One thread owns a share of the rows. In fprop the shares' sums are added in the order of their
// numbers.
#pragma once

#include <string>
#include <string_view>

#include "cpu/support/costs.h"

namespace jaxconv::cpu {

struct Streamed {
  static constexpr int64_t kMaxPositions = kMaxCombined;

  int64_t rows;   // of the filter: its taps times its input channels
  int64_t pitch;  // of a row of sums, in whole vectors
  int64_t lanes;
  int64_t shares;

  static std::string_view refusal(const Problem& problem);
  static Streamed cheapest(const Problem& problem, const Hardware& hardware);
  Work work(const Problem& problem) const;
  int64_t scratch_elements(const Problem& problem, int threads) const;
  int64_t items(Pass /*pass*/) const { return shares; }
  std::string describe() const;
};

}  // namespace jaxconv::cpu
