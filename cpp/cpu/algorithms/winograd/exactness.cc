#include "cpu/algorithms/winograd/exactness.h"

#include <bit>
#include <cmath>
#include <span>

#include "core/scalar.h"

namespace jaxconv::cpu {
namespace {

int64_t nth_sample(int64_t n, int64_t count) {
  constexpr double kGoldenRatio = 0.6180339887;  // its multiples fall in step with no period
  return static_cast<int64_t>(std::fmod(real(n) * kGoldenRatio, 1) * real(count));
}

template <class T>
bool is_integer(T value) {
  return std::trunc(widen(value)) == widen(value);
}

// In step, so that whichever of the two has fractions ends the search early.
template <class T>
bool all_integers(std::span<const T> a, std::span<const T> b) {
  for (size_t i = 0; i < std::max(a.size(), b.size()); ++i) {
    if ((i < a.size() && !is_integer(a[i])) || (i < b.size() && !is_integer(b[i]))) return false;
  }
  return true;
}

// A tap that is zero in all channels of a group.
template <class T>
bool has_masked_tap(const Problem& problem, const T* w) {
  if (problem.taps_last) {
    for (int64_t tap = 0; tap < problem.taps(); ++tap) {
      int64_t at = tap;
      while (at < problem.w_size() && widen(w[at]) == 0) at += problem.taps();
      if (at >= problem.w_size()) return true;
    }
    return false;
  }
  const auto is_masked = [&](const T* first) {
    for (int64_t input = 0; input < problem.group_inputs; ++input, first += problem.outputs()) {
      const auto is_zero = [](T weight) { return widen(weight) == 0; };
      if (!std::all_of(first, first + problem.group_outputs, is_zero)) return false;
    }
    return true;
  };
  for (int64_t tap = 0; tap < problem.taps();
       ++tap, w += problem.group_inputs * problem.outputs()) {
    for (int64_t group = 0; group < problem.groups; ++group) {
      if (is_masked(w + group * problem.group_outputs)) return true;
    }
  }
  return false;
}

// Where weights are pruned, every channel is ignored by some output, and none vouches for a window.
template <class T>
bool is_sparse(std::span<const T> w) {
  constexpr int kSamples = 64;
  constexpr int kEnough = 8;  // of those, if none is zero
  int zeros = 0;
  for (int n = 1; n <= (zeros == 0 ? kEnough : kSamples); ++n)
    zeros += widen(w[nth_sample(n, std::ssize(w))]) == 0;
  return 5 * zeros > 2 * kSamples;
}

}  // namespace

bool needs_plain_sums(const Call& call) {
  const Problem& problem = call.problem;
  bool needs = false;
  with_operand_type(problem.type, [&]<class T>(T) {
    const int64_t apart = problem.a_size() / problem.axes[0].input * call.front.frames;
    const std::span front(static_cast<const T*>(call.front.data), apart);
    const std::span a(static_cast<const T*>(call.a), problem.a_size() - apart);
    const std::span b(static_cast<const T*>(call.b), problem.b_size());
    needs = problem.pass == Pass::kWgrad
                ? all_integers(a, b) && all_integers<T>(front, {})
                : all_integers<T>(b, {}) || has_masked_tap(problem, b.data()) || is_sparse(b);
  });
  return needs;
}

template <class Acc>
bool is_mostly_rough(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels) {
  constexpr double kLeastProducts = 1 << 24;
  if (call.problem.batch > 1 || call.problem.multiplies() < kLeastProducts) return false;
  const TileWindows windows(plan);
  const Points layout(plan, 1, plan.slice, sizeof(Acc));
  TileReader<Acc> reader(plan, kernels, Matrix::kSourceToPoints, source_of(call, plan), 0, layout);
  TileInspector<Acc> inspector(plan, windows, kernels, call.problem.type);
  const int64_t samples = std::clamp<int64_t>(plan.tiles() / 32, 2, 24);
  const AlignedArray<Acc> sizes(plan.sizes_per_tile());
  int64_t rough = 0;
  for (int64_t n = 1; n <= samples; ++n) {
    const int64_t tile = nth_sample(n, plan.tiles());
    rough += std::popcount(inspector.inspect(tile, reader.pixels_of(tile), sizes.data()).rough);
  }
  return 3 * rough > samples * std::ssize(windows.outputs);
}

template bool is_mostly_rough(const Call&, const Winograd&, const Kernels<float>&);
template bool is_mostly_rough(const Call&, const Winograd&, const Kernels<double>&);

}  // namespace jaxconv::cpu
