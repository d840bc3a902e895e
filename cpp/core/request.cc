#include "core/request.h"

#include <algorithm>
#include <cstdlib>

namespace jaxconv {
namespace {

bool all_within(Extents values, int64_t least) {
  return std::ranges::all_of(values, [&](int64_t v) { return least <= v && v <= kMaxExtent; });
}

// Zeros count as ones, so that no product of some of the extents overflows either.
bool addressable(Extents shape) {
  int64_t bytes = sizeof(double);
  return std::ranges::all_of(shape, [&](int64_t extent) {
    return extent >= 0 && !__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes);
  });
}

// The pass must be a plain gather across them.
void set_borders(const Request& request, Problem& problem) {
  const size_t rank = request.borders.size();
  require(rank == 0 || (rank == request.stride.size() && rank <= kTunedRank && !problem.empty()),
          "borders must have one entry for each of at most 3 axes, of arrays that are not empty");
  for (size_t i = kTunedRank - rank; i < kTunedRank; ++i) {
    const int64_t number = request.borders[i + rank - kTunedRank];
    require(number >= 0 && number <= static_cast<int64_t>(Border::kConstant),
            "a border is unknown");
    Axis& axis = problem.axes[i];
    axis.border = static_cast<Border>(number);
    require(axis.border != Border::kConstant ||
                (problem.pass == Pass::kFprop && problem.type == DType::kInt8),
            "a constant border needs fprop in int8");
    const bool dy_wraps =
        axis.border == Border::kCircular && axis.input == axis.output * axis.stride;
    require(problem.pass != Pass::kDgrad || axis.border == Border::kZeros || dy_wraps,
            "a border of dgrad must be circular, around whole strides");
  }
}

// Whether the padding suggests that axis i is time.
//
// Flax pads first and convolves with no padding, and PyTorch's users pad fully and cut the end off.
// So where an axis is likely to be time, only SAME's padding on both sides rules that out.
bool is_causal(const Request& request, size_t i) {
  const size_t rank = request.stride.size();
  const Extents input = request.x.last(rank + 1);
  const Extents output = request.y.last(rank + 1);
  const Extents kernel = request.w.last(rank + 2).first(rank);
  const bool is_line = std::ranges::count_if(kernel, [](int64_t taps) { return taps > 1; }) == 1;
  if (kernel[i] == 1) return false;
  const int64_t reach = (kernel[i] - 1) * request.dilation[i];
  const int64_t step = request.stride[i];
  int64_t low = request.pad[i];
  int64_t high = (output[i] - 1) * step + reach + 1 - input[i] - low;
  if (!request.extension.empty()) {
    low += request.extension[2 * i];
    high += request.extension[2 * i + 1];
  }
  if (std::abs(low - high) > reach % 2 + step - 1) return true;
  const bool is_same = reach - step < low + high && low + high <= reach;
  const bool is_one_sided = (low > 0) != (high > 0);
  const bool is_likely_time = is_line || (i == 0 && rank != 2);
  if (is_one_sided && std::max(low, high) >= reach) return true;
  return is_likely_time && (is_one_sided || !is_same);
}

}  // namespace

Problem checked_problem(const Request& request) {
  const size_t rank = request.stride.size();
  require(rank <= kMaxRank, "the spatial rank must be at most 6");
  require(request.dilation.size() == rank && request.pad.size() == rank,
          "stride, dilation and pad must have one entry per spatial axis");
  require((request.extension.empty() || request.extension.size() == 2 * rank) &&
              all_within(request.extension, -kMaxExtent),
          "extension must have two widths per spatial axis");
  require(request.w.size() >= rank + 2, "w must have the spatial axes and two channel axes");
  require(request.x.size() + 1 >= request.w.size() && request.y.size() == request.x.size(),
          "x and y must have the same rank, which covers w's leading and spatial axes");
  require(addressable(request.x) && addressable(request.w) && addressable(request.y),
          "the size of x, w or y overflows 64 bits");
  require(request.type != DType::kInt32, "operands must be of a float type or int8");

  Problem problem;
  const size_t leading = request.w.size() - rank - 2;
  const size_t spatial = request.x.size() - rank - 1;
  for (size_t i = 0; i < leading; ++i) {
    require(request.w[i] == request.x[i] && request.y[i] == request.x[i],
            "x, w and y must agree in their leading axes");
    problem.replicas *= request.x[i];
  }
  for (size_t i = leading; i < spatial; ++i) {
    require(request.y[i] == request.x[i], "x and y must have the same batch");
    problem.batch *= request.x[i];
  }

  const Extents input = request.x.subspan(spatial, rank);
  const Extents output = request.y.subspan(spatial, rank);
  const Extents kernel = request.w.subspan(leading, rank);
  require(all_within(input, 0) && all_within(output, 0), "spatial extents must be below 2^31");
  require(all_within(kernel, 1), "kernel extents must be from 1 to 2^31 - 1");
  require(all_within(request.stride, 1), "stride must be from 1 to 2^31 - 1");
  require(all_within(request.dilation, 1), "dilation must be from 1 to 2^31 - 1");
  require(all_within(request.pad, -kMaxExtent), "pad must be below 2^31 in magnitude");
  problem.rank = rank <= kTunedRank ? kTunedRank : kMaxRank;
  for (size_t i = 0; i < rank; ++i) {
    problem.axes[problem.rank - rank + i] = {
        input[i], output[i], kernel[i], request.stride[i], request.dilation[i], request.pad[i]};
  }

  const int64_t inputs = request.x.back();
  const int64_t outputs = request.y.back();
  require(request.groups >= 1 && request.groups <= kMaxExtent && inputs % request.groups == 0 &&
              outputs % request.groups == 0,
          "groups must be from 1 to 2^31 - 1 and divide the channels of x and y");
  require(request.w[leading + rank] == inputs / request.groups && request.w.back() == outputs,
          "w must end in [channels of x / groups, channels of y]");
  problem.groups = request.groups;
  problem.group_inputs = inputs / request.groups;
  problem.group_outputs = outputs / request.groups;

  problem.pass = request.pass;
  problem.type = request.type;
  problem.flip = request.flip;
  problem.highest_precision = request.highest_precision;
  for (size_t i = 0; i < rank; ++i)
    problem.axes[problem.rank - rank + i].is_causal = is_causal(request, i);
  problem.channels_first = request.channels_first;
  problem.transposed_filter = request.transposed_filter;
  require(!problem.transposed_filter ||
              (problem.pass != Pass::kWgrad && problem.groups == 1 && !problem.channels_first &&
               problem.rank <= kTunedRank && !problem.empty()),
          "a transposed filter needs fprop or dgrad of one group, with the channels last, at most "
          "3 spatial axes and no empty array");
  problem.taps_last = request.taps_last;
  require(!problem.taps_last || (problem.transposed_filter && problem.pass == Pass::kFprop),
          "a filter with its taps last needs fprop, and its outputs first");
  problem.is_prepared = request.is_prepared;
  set_borders(request, problem);
  return problem;
}

Problem with_tail(Problem problem, const TailRequest& tail) {
  const auto [head, samples, sums, row_bytes] = tail;
  require(head != Head::kNoTail, "a generated kernel needs the name of its head");
  require(problem.pass != Pass::kWgrad && problem.type != DType::kFloat64 && !problem.empty(),
          "a tail needs fprop or dgrad, in a type other than float64, with no empty array");
  require(sums >= 0 && sums <= kMaxTailSums, "a tail has at most 8 sums");
  const bool divides = problem.replicas == 1 && samples >= 1 && problem.batch % samples == 0;
  require(samples == problem.replicas || divides,
          "a tail's samples must be the replicas, or divide the batch");
  problem.head = head;
  problem.tail_sums = static_cast<int>(sums);
  problem.summed_row_bytes = static_cast<int>(std::clamp<int64_t>(row_bytes, 0, kMaxExtent));
  if (samples != problem.replicas) {
    problem.shares_filter = true;
    problem.replicas = samples;
    problem.batch /= samples;
  }
  return problem;
}

}  // namespace jaxconv
