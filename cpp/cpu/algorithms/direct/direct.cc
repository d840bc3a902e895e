#include "core/direct_sum.h"
#include "cpu/algorithms/algorithms.h"

namespace jaxconv::cpu {

void direct(const Call& call, const Pool& pool) {
  const Problem& problem = call.problem;
  with_type_and_rank(problem, [&]<class T, int kRank>() {
    parallel_for(pool, problem.result_size(), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        finish_element<T>(call, index,
                          problem.pass == Pass::kWgrad
                              ? pixel_sum<T, kRank>(call, index, 0, problem.output_pixels())
                              : window_sum<T, kRank>(call, index));
      }
    });
  });
}

}  // namespace jaxconv::cpu
