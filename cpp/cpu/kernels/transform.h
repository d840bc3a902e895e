// Winograd's matrices, derived at compile time and applied along one axis. See Transform.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// By their number, with infinity as the last. These are exact in binary, and the six give less than
// half the error of the usual 0, ±1, ±2.
inline constexpr double kPoints[kMaxWinogradPoints + 1][kMaxWinogradPoints - 1] = {
    {}, {}, {}, {0, 1}, {0, 1, -1}, {0, 0.75, -0.75, 2}, {0, 0.625, -0.625, 1.5, -1.5}};

// One matrix of F(tile, taps).
struct Scheme {
  Matrix matrix;
  int tile;
  int taps;

  constexpr int points() const { return tile + taps - 1; }
  constexpr bool reads_an_image() const {
    return matrix == Matrix::kSourceToPoints || matrix == Matrix::kTargetToPoints;
  }
  constexpr int inputs() const {
    if (matrix == Matrix::kFilterToPoints) return taps;
    return matrix == Matrix::kTargetToPoints ? tile : points();
  }
  constexpr int outputs() const {
    if (matrix == Matrix::kPointsToFilter) return taps;
    return matrix == Matrix::kPointsToTarget ? tile : points();
  }

  constexpr double coefficient(int output, int input) const {
    switch (matrix) {
      case Matrix::kSourceToPoints: return of_source(output, input);
      case Matrix::kFilterToPoints: return of_filter(output, input);
      case Matrix::kPointsToFilter: return of_filter(input, output);
      case Matrix::kTargetToPoints: return of_target(output, input);
      default: return of_target(input, output);
    }
  }

  // Six points come in pairs of opposite sign, whose terms differ only in their signs. So a sum and
  // a difference on the points' side leave each of a pair half of its terms.
  constexpr bool has_pairs() const { return points() == 6 && !is_plain(); }
  constexpr bool reads_points() const {
    return matrix == Matrix::kPointsToTarget || matrix == Matrix::kPointsToFilter;
  }
  constexpr double paired_coefficient(int output, int input) const {
    const int point = reads_points() ? input : output;
    if (!has_pairs() || point == 0 || point == 5) return coefficient(output, input);
    const auto at = [&](int other) {
      return reads_points() ? coefficient(output, other) : coefficient(other, input);
    };
    return (point % 2 == 1 ? at(point) + at(point + 1) : at(point - 1) - at(point)) / 2;
  }

  // Lagrange interpolation, with its divisors moved to the filter's side. A single tap or a single
  // output has nothing to gain from it, so there the points are the pixels.
  constexpr bool is_plain() const { return taps == 1 || tile == 1; }
  constexpr double of_source(int point, int i) const {
    return is_plain() ? point == i : root_product(point, i, points() - 1);
  }
  constexpr double of_target(int point, int i) const {
    if (tile == 1) return 1;
    return taps == 1 ? point == i : power(point, i, tile);
  }
  constexpr double of_filter(int point, int i) const {
    if (is_plain()) return taps == 1 || point == i;
    double divisor = 1;
    for (int other = 0; other < points() - 1 && point < points() - 1; ++other) {
      if (other != point) divisor *= kPoints[points()][point] - kPoints[points()][other];
    }
    return power(point, i, taps) / divisor;
  }

  // A point raised to the power i, of a polynomial with `terms` coefficients.
  constexpr double power(int point, int i, int terms) const {
    if (point == points() - 1) return i == terms - 1 ? 1 : 0;
    return i == 0 ? 1 : kPoints[points()][point] * power(point, i - 1, terms);
  }

  // Coefficient i of the monic polynomial whose roots are the first `count` points but `point`.
  constexpr double root_product(int point, int i, int count) const {
    if (count == 0 || i < 0) return i == 0 ? 1 : 0;
    if (count - 1 == point) return root_product(point, i, count - 1);
    return root_product(point, i - 1, count - 1) -
           kPoints[points()][count - 1] * root_product(point, i, count - 1);
  }
};

// Terms with a coefficient of zero must be left out, not multiplied: they may hold a NaN.
template <class Acc, Scheme kScheme, int kOutput, int kInput = 0>
JAXCONV_INLINE Vector<Acc> matrix_row(const Vector<Acc>* inputs) {
  if constexpr (kInput == kScheme.inputs()) {
    return -Vector<Acc>{};  // adding it compiles to nothing
  } else {
    constexpr auto kFactor = static_cast<Acc>(kScheme.paired_coefficient(kOutput, kInput));
    const Vector<Acc> rest = matrix_row<Acc, kScheme, kOutput, kInput + 1>(inputs);
    if constexpr (kFactor == 0) return rest;
    return rest + kFactor * inputs[kInput];
  }
}

JAXCONV_INLINE void add_and_subtract_pairs(auto* points) {
  JAXCONV_UNROLL
  for (int i = 1; i < 5; i += 2) {
    const auto difference = points[i] - points[i + 1];
    points[i] += points[i + 1];
    points[i + 1] = difference;
  }
}

template <class Acc, Scheme kScheme, int... kOutput>
JAXCONV_INLINE void store_rows(Vector<Acc>* inputs, Acc* target, int64_t pitch, bool adds,
                               std::integer_sequence<int, kOutput...> /*outputs*/) {
  if constexpr (kScheme.has_pairs() && kScheme.reads_points()) add_and_subtract_pairs(inputs);
  Vector<Acc> rows[] = {matrix_row<Acc, kScheme, kOutput>(inputs)...};
  if constexpr (kScheme.has_pairs() && !kScheme.reads_points()) add_and_subtract_pairs(rows);
  JAXCONV_UNROLL
  for (unsigned i = 0; i < sizeof...(kOutput); ++i, target += pitch)
    store(target,
          kScheme.matrix == Matrix::kPointsToTarget && adds ? load(target) + rows[i] : rows[i]);
}

template <class T, class Acc, Scheme kScheme>
void transform_from(const Transform<Acc>& description) {
  constexpr int kInputs = kScheme.inputs();
  const Transform<Acc> job = description;  // a copy cannot alias the stores
  const int64_t input_pitch = job.inputs.step * job.inner;
  const int64_t output_pitch = job.outputs.step * job.inner * job.target_pitch;
  for (int64_t outer = 0; outer < job.outer; ++outer) {
    const int64_t first_input = (outer * job.inputs.extent + job.inputs.first) * job.inner;
    const int64_t first_output = (outer * job.outputs.extent + job.outputs.first) * job.inner;
    for (int64_t inner = 0; inner < job.inner; ++inner) {
      const T* rows[kInputs];
      JAXCONV_UNROLL
      for (int i = 0; i < kInputs; ++i)
        rows[i] = static_cast<const T*>(job.sources[first_input + i * input_pitch + inner]);
      Acc* target = job.target + (first_output + inner) * job.target_pitch;
      for (int64_t at = job.shift; at < job.shift + job.columns; at += kLanes<Acc>) {
        Vector<Acc> inputs[kInputs];
        JAXCONV_UNROLL
        for (int i = 0; i < kInputs; ++i) inputs[i] = load(rows[i] + at);
        store_rows<Acc, kScheme>(inputs, target, output_pitch, job.adds,
                                 std::make_integer_sequence<int, kScheme.outputs()>{});
        target += kLanes<Acc>;
      }
    }
  }
}

template <class Acc, Scheme kScheme>
void transform(const Transform<Acc>& job) {
  if constexpr (std::is_same_v<Acc, float> && kScheme.reads_an_image()) {
    if (job.is_bfloat16) return transform_from<BFloat16, Acc, kScheme>(job);
  }
  transform_from<Acc, Acc, kScheme>(job);
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
