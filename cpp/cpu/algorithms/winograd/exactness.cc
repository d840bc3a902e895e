#include "cpu/algorithms/winograd/exactness.h"

#include <cmath>
#include <span>

#include "core/scalar.h"

namespace jaxconv::cpu {
namespace {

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

}  // namespace

bool needs_plain_sums(const Call& call) {
  const Problem& problem = call.problem;
  bool needs = false;
  with_operand_type(problem.type, [&]<class T>(T) {
    const std::span a(static_cast<const T*>(call.a), problem.a_size());
    const std::span b(static_cast<const T*>(call.b), problem.b_size());
    needs = problem.pass == Pass::kWgrad
                ? all_integers(a, b)
                : all_integers<T>(b, {}) || has_masked_tap(problem, b.data());
  });
  return needs;
}

}  // namespace jaxconv::cpu
