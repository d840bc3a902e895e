// Joins the splits of a wgrad: sums over ranges of the positions, which threads find apart.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/support/parallel.h"

namespace jaxconv::cpu {

// Adds the splits, which lie `size` apart, to the first, in order. Many threads leave many splits
// of a small filter, so they share out its cache lines. add(terms, sums, count) gets whole vectors.
template <class T, class Add>
void add_up_splits(const Pool& pool, T* partials, int64_t splits, int64_t size, const Add& add) {
  constexpr int64_t kRun = 4 * kLineBytes / sizeof(T);
  const Pool used = pool.for_streaming((splits - 1) * size);
  parallel_for(used, ceil_div(size, kRun), [&](int64_t begin, int64_t end) {
    T* const sums = partials + begin * kRun;
    const int64_t count = std::min(size, end * kRun) - begin * kRun;
    for (int64_t split = 1; split < splits; ++split) add(sums + split * size, sums, count);
  });
}

}  // namespace jaxconv::cpu
