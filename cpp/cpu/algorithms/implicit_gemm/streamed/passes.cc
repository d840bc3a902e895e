#include <algorithm>

#include "core/direct_sum.h"
#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/channel_table.h"
#include "cpu/algorithms/implicit_gemm/streamed/plan.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

// A position whose window has a pixel of x, and not padding, at some tap.
struct Meeting {
  int64_t position;
  int64_t pixel;
};

List<List<Meeting>> meetings_by_tap(const Problem& problem) {
  List<List<Meeting>> meetings(problem.taps());
  for (int64_t position = 0; position < problem.output_pixels(); ++position) {
    int64_t at[kTunedRank];
    int64_t sample = position;
    for (int i = kTunedRank - 1; i >= 0; --i) at[i] = pop(sample, problem.axes[i].output);
    for_each_tap<0>(problem, at, sample, 0, [&](int64_t pixel, int64_t tap) {
      meetings[tap].push_back({position, pixel});
    });
  }
  return meetings;
}

// Calls body(x, the other operand, the kernels by their terms) with the operands' own type.
template <class Acc, class Body>
void with_operands(const Call& call, const Kernels<Acc>& kernels, const Body& body) {
  with_operand_type(call.problem.type, [&]<class T>(T) {
    if constexpr (std::is_same_v<Accumulator<T>, Acc>) {
      body(static_cast<const T*>(call.a), static_cast<const T*>(call.b),
           kernels.combine[type_index(call.problem.type)]);
    }
  });
}

}  // namespace

template <class Acc>
void correlate(const Call& call, const Streamed& plan, const Kernels<Acc>& kernels,
               const Pool& pool) {
  const int64_t inputs = call.problem.inputs();
  const int64_t outputs = call.problem.outputs();
  const int64_t positions = call.problem.output_pixels();
  const int64_t size = positions * plan.pitch;
  const auto meetings = meetings_by_tap(call.problem);
  const Scratch<Acc> partials(Use::kShared, plan.shares * size);

  with_operands(call, kernels, [&](const auto* x, const auto* w, const auto& combine) {
    const auto sum = [&](Range rows, Acc* sums) {
      std::fill_n(sums, size, Acc{0});
      Combination<Acc> job{
          .factors = {}, .rows = {}, .columns = outputs, .sums = sums, .resume = true};
      const auto add = [&](int64_t row, int64_t step, int64_t terms) {
        for (int64_t i = 0; i < terms; ++i) job.rows[i] = w + (row + i * step) * outputs;
        for (const auto [position, pixel] : meetings[row / inputs]) {
          for (int64_t i = 0; i < terms; ++i)
            job.factors[i] = widen(x[pixel * inputs + row % inputs + i * step]);
          job.sums = sums + position * plan.pitch;
          combine[terms](job);
        }
      };
      // The hardware fetches ahead along a few long streams, so the rows that are combined lie far
      // apart.
      for (int64_t first = rows.begin, count = 0; first < rows.end; first += count) {
        count = std::min(inputs - first % inputs, rows.end - first);
        const int64_t step = count / kMaxCombined;
        for (int64_t row = first; row < first + step; ++row) add(row, step, kMaxCombined);
        if (const int64_t left = count % kMaxCombined) add(first + count - left, 1, left);
      }
    };
    parallel_for(pool, plan.shares, [&](int64_t begin, int64_t end) {
      for (int64_t share = begin; share < end; ++share) {
        sum(nth_share(share, plan.shares, plan.rows), partials.data() + share * size);
      }
    });
  });

  for (int64_t share = 1; share < plan.shares; ++share) {
    kernels.add(partials.data() + share * size, partials.data(), size);
  }
  const ChannelTable<Acc> table(call);
  const List<int64_t> result_rows = multiples_of(outputs, positions);
  kernels.apply_epilogue({.epilogue = &call.epilogue,
                          .sums = partials.data(),
                          .sums_pitch = plan.pitch,
                          .per_channel = table.from(0),
                          .first = 0,
                          .result_rows = result_rows.data(),
                          .rows = positions,
                          .columns = outputs});
}

template <class Acc>
void filter_gradient(const Call& call, const Streamed& plan, const Kernels<Acc>& kernels,
                     const Pool& pool) {
  const int64_t inputs = call.problem.inputs();
  const int64_t outputs = call.problem.outputs();
  const auto meetings = meetings_by_tap(call.problem);
  const Epilogue& epilogue = call.epilogue;
  const bool stores_sums = epilogue.is_simple() && epilogue.type == accumulator_of(epilogue.type) &&
                           outputs == plan.pitch;

  with_operands(call, kernels, [&](const auto* x, const auto* dy, const auto& combine) {
    share_out(pool, plan.shares, [&](const Share& share) {
      const Scratch<Acc> sums(Use::kSums, plan.pitch);
      Combination<Acc> job{
          .factors = {}, .rows = {}, .columns = outputs, .sums = sums.data(), .resume = false};
      share.for_each([&](int64_t index) {
        const Range rows = nth_share(index, plan.shares, plan.rows);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          int terms = 0;
          for (const auto [position, pixel] : meetings[row / inputs]) {
            job.factors[terms] = widen(x[pixel * inputs + row % inputs]);
            job.rows[terms++] = dy + position * outputs;
          }
          const int64_t first = row * outputs;
          if (stores_sums) job.sums = static_cast<Acc*>(epilogue.result) + first;
          combine[terms](job);
          if (stores_sums) continue;
          kernels.apply_epilogue({.epilogue = &epilogue,
                                  .sums = sums.data(),
                                  .sums_pitch = 0,
                                  .per_channel = {},
                                  .first = 0,
                                  .result_rows = &first,
                                  .rows = 1,
                                  .columns = outputs});
        }
      });
    });
  });
}

template void correlate(const Call&, const Streamed&, const Kernels<float>&, const Pool&);
template void correlate(const Call&, const Streamed&, const Kernels<double>&, const Pool&);
template void filter_gradient(const Call&, const Streamed&, const Kernels<float>&, const Pool&);
template void filter_gradient(const Call&, const Streamed&, const Kernels<double>&, const Pool&);

}  // namespace jaxconv::cpu
