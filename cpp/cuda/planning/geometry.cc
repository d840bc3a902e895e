#include "cuda/planning/geometry.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <span>

namespace jaxconv::cuda {
namespace {

// Sums of a few coordinates, and counts rounded up to whole tiles, must stay below 2^31.
constexpr int64_t kMaxCoordinate = int64_t{1} << 28;
constexpr int64_t kMaxChannels = int64_t{1} << 24;
constexpr int64_t kMaxCount = (int64_t{1} << 31) - (1 << 16);

Slide slide_of(const Axis& axis, bool transposed, bool flip, TapOrder order) {
  // Tap t of w, as it is stored, pairs output o with input o * stride + shift + t * dilation.
  const int64_t dilation = flip ? -axis.dilation : axis.dilation;
  const int64_t shift = (flip ? (axis.kernel - 1) * axis.dilation : 0) - axis.pad;
  const int64_t period = transposed ? axis.stride : 1;
  const int64_t tap_step = period / std::gcd(period, dilation);
  const int64_t target = transposed ? axis.input : axis.output;
  Slide slide{.source = narrow(transposed ? axis.output : axis.input),
              .target = narrow(target),
              .kernel = narrow(axis.kernel),
              .source_step = narrow(transposed ? 1 : axis.stride),
              .target_step = narrow(period),
              .tap_step = narrow(tap_step),
              .offset_step = narrow(transposed ? -dilation * tap_step / period : dilation),
              .positions = Divisor(ceil_div(target, period)),
              .phases = Divisor(std::min(period, target)),
              .taps = {}};
  for (Taps& taps : slide.taps) taps.count = Divisor(0);

  const bool reverse = order == TapOrder::kByOffset && slide.offset_step < 0;
  for (int64_t first = 0; first < std::min(tap_step, axis.kernel); ++first) {
    const int64_t count = ceil_div(axis.kernel - first, tap_step);
    const int64_t tap = reverse ? first + (count - 1) * tap_step : first;
    const int64_t input = shift + tap * dilation;
    const int64_t phase = (input % period + period) % period;
    slide.taps[phase] = {Divisor(count), narrow(tap),
                         narrow(transposed ? (phase - input) / period : input)};
  }
  if (reverse) {
    slide.tap_step = -slide.tap_step;
    slide.offset_step = -slide.offset_step;
  }
  return slide;
}

}  // namespace

Divisor::Divisor(int64_t divisor) : value(narrow(divisor)) {
  if (divisor <= 1) return;
  const auto d = static_cast<uint64_t>(divisor);
  shift = std::bit_width(d - 1);
  multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - d) << 32U) / d + 1);
}

Reach Slide::reach() const {
  Reach all{INT32_MAX, INT32_MIN};
  for (const Taps& phase : std::span(taps, phases.value)) {
    if (phase.count.value == 0) continue;
    const int other_end = phase.offset + (phase.count.value - 1) * offset_step;
    all = {std::min({all.first, phase.offset, other_end}),
           std::max({all.last, phase.offset, other_end})};
  }
  return all.first <= all.last ? all : Reach{0, 0};
}

Geometry::Geometry(const Problem& problem, TapOrder order)
    : batch(narrow(problem.batch)),
      positions(batch),
      phases(1),
      taps(narrow(problem.taps())),
      filter_columns(narrow(problem.outputs())),
      filter_size(problem.shares_filter ? 0 : problem.w_size()) {
  const bool transposed = problem.pass == Pass::kDgrad;
  for (int i = 0; i < kTunedRank; ++i) {
    axes[i] = slide_of(problem.axes[i], transposed, problem.flip, order);
    positions *= axes[i].positions.value;
    phases *= axes[i].phases.value;
  }
  sources = Divisor(transposed ? problem.group_outputs : problem.group_inputs);
  targets = Divisor(transposed ? problem.group_inputs : problem.group_outputs);
  source_channels = narrow(problem.groups * sources.value);
  target_channels = narrow(problem.groups * targets.value);
  source_size = transposed ? problem.y_size() : problem.x_size();
  target_size = transposed ? problem.x_size() : problem.y_size();
}

void Geometry::fold_row(int factor) {
  Slide& row = axes[kRowAxis];
  for (int phase = row.target_step; phase < row.target_step * factor; ++phase) {
    row.taps[phase] = row.taps[phase - row.target_step];
    row.taps[phase].offset += row.source_step;
  }
  positions /= row.positions.value;
  phases /= row.phases.value;
  row.source_step *= factor;
  row.target_step *= factor;
  row.positions = Divisor(ceil_div(row.target, row.target_step));
  row.phases = Divisor(std::min(row.target_step, row.target));
  positions *= row.positions.value;
  phases *= row.phases.value;
}

Problem with_merged_pixels(Problem problem) {
  Axis& row = problem.axes[kRowAxis];
  const int64_t merged = std::gcd(std::gcd(row.stride, row.kernel), std::gcd(row.pad, row.input));
  const bool needs_its_channels = problem.has_tail() && problem.pass == Pass::kDgrad;
  if (problem.groups > 1 || problem.flip || row.dilation > 1 || needs_its_channels ||
      problem.group_inputs * merged > kMaxChannels) {
    return problem;
  }
  for (int64_t* extent : {&row.stride, &row.kernel, &row.pad, &row.input}) *extent /= merged;
  problem.group_inputs *= merged;
  return problem;
}

std::string_view geometry_refusal(const Problem& problem) {
  if (problem.rank > kTunedRank) return "it needs a spatial rank of at most 3";
  const int64_t pixels = std::max(problem.input_pixels(), problem.output_pixels());
  if (std::max(pixels * (problem.shares_filter ? problem.replicas : 1), problem.w_size()) >
      kMaxCount)
    return "it needs fewer than 2^31 pixels and weights";
  if (std::max(problem.inputs(), problem.outputs()) > kMaxChannels)
    return "it needs at most 2^24 channels";
  for (const Axis& axis : problem.axes) {
    if (axis.stride > kMaxPhases) return "it needs strides of at most 32";
    if (std::max({axis.input, axis.output * axis.stride, axis.kernel * axis.dilation,
                  std::abs(axis.pad)}) > kMaxCoordinate) {
      return "it needs extents, padding and dilated kernels of at most 2^28";
    }
  }
  return "";
}

}  // namespace jaxconv::cuda
