#include <algorithm>

#include "cpu/algorithms/algorithms.h"

namespace jaxconv::cpu {
namespace {

// With constant strides the compiler vectorises it.
template <int kAStride, int kBStride>
void combine(BooleanFunction function, Logical::Sources from, uint8_t* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = function(from.a[i * kAStride], from.b[i * kBStride]);
}

}  // namespace

void logical(const Logical& job, const Pool& pool) {
  constexpr int64_t kItemSize = 1 << 16;
  constexpr decltype(&combine<0, 0>) kByStrides[2][2] = {{combine<0, 0>, combine<0, 1>},
                                                         {combine<1, 0>, combine<1, 1>}};
  const Logical::Axis& row = job.axes[0];
  parallel_for(pool, ceil_div(job.size, kItemSize), [&](int64_t begin, int64_t end) {
    const int64_t stop = std::min(job.size, end * kItemSize);
    for (int64_t index = begin * kItemSize, count = 0; index < stop; index += count) {
      count = std::min(row.extent - index % row.extent, stop - index);
      kByStrides[row.a_stride][row.b_stride](job.function, job.sources(index), job.result + index,
                                             count);
    }
  });
}

}  // namespace jaxconv::cpu
