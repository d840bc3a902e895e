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
Acc largest(const Acc* const* rows, int64_t count, int64_t columns) {
  constexpr int kTogether = 4;  // rows, which share the loop's own instructions
  Indices<Acc> bits{};
  int64_t r = 0;
  for (; r + kTogether <= count; r += kTogether) {
    const Acc* const some[kTogether] = {rows[r], rows[r + 1], rows[r + 2], rows[r + 3]};
    for (int64_t at = 0; at < columns; at += kLanes<Acc>) {
      const auto pair = [&](int i) {
        return larger(magnitude_bits(some[i] + at), magnitude_bits(some[i + 1] + at));
      };
      bits = larger(bits, larger(pair(0), pair(2)));
    }
  }
  for (; r < count; ++r) {
    for (int64_t at = 0; at < columns; at += kLanes<Acc>) {
      bits = larger(bits, magnitude_bits(rows[r] + at));
    }
  }
  return largest_lane<Acc>(bits, std::make_integer_sequence<int, kLanes<Acc>>{});
}

template <class Acc>
void weigh(const Weighing<Acc>& description) {
  const Weighing<Acc> job = description;  // a copy cannot alias the stores
  for (int64_t column = 0; column < job.columns; column += kLanes<Acc>) {
    Vector<Acc> total = load(job.totals + column);
    auto largest = read<Indices<Acc>>(job.largest + column);
    const auto add = [&](const Acc* from) {
      const Indices<Acc> bits = magnitude_bits(from);
      largest = larger(largest, bits);
      return reinterpret<Vector<Acc>>(bits);
    };
    const int64_t pitch = job.columns;
    for (int64_t plane = 0; plane < job.planes; ++plane) {
      const Acc* row = job.values + plane * job.plane_pitch + column;
      const Acc* const end = row + job.rows * pitch;
      for (; row + 3 * pitch < end; row += 4 * pitch) {
        total += (add(row) + add(row + pitch)) + (add(row + 2 * pitch) + add(row + 3 * pitch));
      }
      for (; row < end; row += pitch) total += add(row);
    }
    store(job.totals + column, total);
    write(job.largest + column, largest);
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
