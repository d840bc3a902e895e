// How large values are. Magnitudes are compared by their bits, so NaN is the largest of all.
#pragma once

#include <limits>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

template <class Acc>
JAXCONV_INLINE Indices<Acc> magnitude_bits(const Acc* from) {
  using Bits = std::remove_cvref_t<decltype(Indices<Acc>{}[0])>;
  constexpr Bits kAllButSign = std::numeric_limits<Bits>::max();
  return read<Indices<Acc>>(from) & kAllButSign;
}

template <class V>
JAXCONV_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class Acc, int kDistance = kLanes<Acc> / 2, int... kLane>
JAXCONV_INLINE Acc largest_lane(Indices<Acc> bits, std::integer_sequence<int, kLane...> lanes) {
  bits = larger(bits, shuffle(bits, Indices<Acc>{(kLane ^ kDistance)...}));
  if constexpr (kDistance > 1) return largest_lane<Acc, kDistance / 2>(bits, lanes);
  return read<Acc>(&bits);
}

template <class Acc>
JAXCONV_INLINE Acc largest_lane(Indices<Acc> bits) {
  return largest_lane<Acc>(bits, std::make_integer_sequence<int, kLanes<Acc>>{});
}

JAXCONV_INLINE auto magnitude_bits(const BFloat16* from) {
  return read<Vector<int16_t, kLanes<float>>>(from) & INT16_MAX;
}

JAXCONV_INLINE auto widened_bits(auto bits) {
  if constexpr (sizeof bits == kVectorBytes) {
    return bits;
  } else {
    return reinterpret<Indices<float>>(load_words(&bits) << 16U);
  }
}

// The vectors share the loads of the rows' addresses.
template <int kVectors, class T, class Acc>
JAXCONV_INLINE Indices<Acc> largest_of_columns(const void* const* rows, int64_t count,
                                               int64_t first, Acc* by_column) {
  decltype(magnitude_bits(static_cast<const T*>(*rows))) bits[kVectors] = {};
#pragma GCC unroll 2
  for (int64_t r = 0; r < count; ++r) {
    const T* const row = static_cast<const T*>(rows[r]) + first;
    JAXCONV_UNROLL
    for (int n = 0; n < kVectors; ++n)
      bits[n] = larger(bits[n], magnitude_bits(row + n * kLanes<Acc>));
  }
  JAXCONV_UNROLL
  for (int n = 0; n < kVectors; ++n) {
    write(by_column + n * kLanes<Acc>, widened_bits(bits[n]));
    bits[0] = larger(bits[0], bits[n]);
  }
  return widened_bits(bits[0]);
}

template <class T, class Acc>
Acc largest(const void* const* rows, int64_t count, int64_t first, int64_t columns,
            Acc* by_column) {
  constexpr int64_t kWidth = kLanes<Acc>;
  Indices<Acc> bits{};
  int64_t at = 0;
  for (; at + 3 * kWidth < columns; at += 4 * kWidth)
    bits = larger(bits, largest_of_columns<4, T>(rows, count, first + at, by_column + at));
  for (; at + kWidth < columns; at += 2 * kWidth)
    bits = larger(bits, largest_of_columns<2, T>(rows, count, first + at, by_column + at));
  if (at < columns)
    bits = larger(bits, largest_of_columns<1, T>(rows, count, first + at, by_column + at));
  return largest_lane<Acc>(bits);
}

template <int kRows, class Acc>
JAXCONV_INLINE void weigh_rows(const Weighing<Acc>& job, int64_t first, int64_t column,
                               Vector<Acc>& total, Indices<Acc>& largest) {
  Vector<Acc> sums[kRows] = {};
  const Acc* values = job.values + first * job.columns + column;
  for (int64_t plane = 0; plane < job.planes; ++plane, values += job.plane_pitch) {
    Indices<Acc> most{};
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Indices<Acc> bits = magnitude_bits(values + r * job.columns);
      most = r == 0 ? bits : larger(most, bits);
      sums[r] += reinterpret<Vector<Acc>>(bits);
    }
    largest = larger(largest, most);
  }
  JAXCONV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    store(job.weights + (first + r) * job.weights_pitch + column, sums[r]);
    total += sums[r];
  }
}

template <class Acc>
void weigh(const Weighing<Acc>& description) {
  constexpr int kTogether = 8;            // rows, whose sums do not wait for each other
  const Weighing<Acc> job = description;  // a copy cannot alias the stores
  for (int64_t column = 0; column < job.columns; column += kLanes<Acc>) {
    Vector<Acc> total = load(job.totals + column);
    auto largest = read<Indices<Acc>>(job.largest + column);
    int64_t r = 0;
    for (; r + kTogether <= job.rows; r += kTogether)
      weigh_rows<kTogether>(job, r, column, total, largest);
    for (; r < job.rows; ++r) weigh_rows<1>(job, r, column, total, largest);
    store(job.totals + column, total);
    write(job.largest + column, largest);
  }
}

// Shares are never negative, so their bits are in order, and their inverted bits in reverse order.
template <class Acc>
void find_shares(const Shares<Acc>& description) {
  using Bits = std::remove_cvref_t<decltype(Indices<Acc>{}[0])>;
  constexpr Bits kAllButSign = std::numeric_limits<Bits>::max();
  const Shares<Acc> job = description;  // a copy cannot alias the stores
  for (int64_t r = 0; r < job.rows; ++r) {
    Vector<Acc> total{};
    Indices<Acc> most{};
    Indices<Acc> inverted_least{};
    for (int64_t at = 0; at < job.columns; at += kLanes<Acc>) {
      const Vector<Acc> scale = load(job.scales + at);
      const Vector<Acc> share = load(job.weights + r * job.pitch + at) * scale;
      const auto bits = reinterpret<Indices<Acc>>(share);
      total += share;
      most = larger(most, bits);
      inverted_least = larger(inverted_least, (bits ^ kAllButSign) & (scale != 0));
    }
    const Acc inverted = largest_lane<Acc>(inverted_least);
    write(job.least + r, read<Bits>(&inverted) ^ kAllButSign);
    job.total[r] = sum_of_lanes<Acc>(total);
    job.most[r] = largest_lane<Acc>(most);
  }
}

template <int kRows, class Acc>
JAXCONV_INLINE bool rows_outweigh(const Comparison<Acc>& job, const Acc* rows) {
  Vector<Acc> bound{};
  Vector<Acc> sums[kRows] = {};
  for (int64_t at = 0; at < job.columns; at += kLanes<Acc>) {
    bound += load(job.bound + at) * load(job.bound_weights + at);
    const Vector<Acc> weights = load(job.row_weights + at);
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r] += load(rows + r * job.pitch + at) * weights;
  }
  bool holds = true;
  JAXCONV_UNROLL
  for (int r = 0; r < kRows; ++r) holds &= sum_of_lanes<Acc>(sums[r] - bound) >= 0;
  return holds;
}

template <class Acc>
bool outweighs(const Comparison<Acc>& job) {
  bool holds = true;
  int64_t r = 0;
  for (; r + 4 <= job.count; r += 4) holds &= rows_outweigh<4>(job, job.rows + r * job.pitch);
  for (; r < job.count; ++r) holds &= rows_outweigh<1>(job, job.rows + r * job.pitch);
  return holds;
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
