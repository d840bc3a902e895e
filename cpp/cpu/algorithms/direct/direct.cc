#include <algorithm>
#include <type_traits>

#include "core/direct_sum.h"
#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/channel_table.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kMaxPiece = 64;  // whole vectors of any instruction set

template <class T, int kRank, class Acc>
void sum_piece(const Call& call, const Kernels<Acc>& kernels, const ChannelTable<Acc>& table,
               Range piece) {
  const Problem& problem = call.problem;
  Acc sums[kMaxPiece] = {};
  for (int64_t index = piece.begin; index < piece.end; ++index) {
    sums[index - piece.begin] = problem.pass == Pass::kWgrad
                                    ? pixel_sum<T, kRank>(call, index, 0, problem.output_pixels())
                                    : window_sum<T, kRank>(call, index);
  }
  kernels.apply_epilogue({.epilogue = &call.epilogue,
                          .sums = sums,
                          .sums_pitch = 0,
                          .per_channel = table.from(piece.begin % problem.result_channels()),
                          .first = 0,
                          .result_rows = &piece.begin,
                          .rows = 1,
                          .columns = piece.size()});
}

}  // namespace

template <class Acc>
void direct(const Call& call, const Kernels<Acc>& kernels, const Pool& pool) {
  const int64_t size = call.problem.result_size();
  const int64_t piece = std::clamp<int64_t>(size / 256, 1, kMaxPiece);  // few sums may be long ones
  ChannelTable<Acc> table(call, call.problem.result_channels() + piece);
  table.fill(0, call.problem.result_channels());
  with_type_and_rank(call.problem, [&]<class T, int kRank>() {
    if constexpr (std::is_same_v<Accumulator<T>, Acc>) {
      parallel_for(pool, ceil_div(size, piece), [&](int64_t begin, int64_t end) {
        for (int64_t n = begin; n < end; ++n) {
          sum_piece<T, kRank>(call, kernels, table, nth_piece(n, piece, size));
        }
      });
    }
  });
}

template void direct(const Call&, const Kernels<float>&, const Pool&);
template void direct(const Call&, const Kernels<double>&, const Pool&);
template void direct(const Call&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
