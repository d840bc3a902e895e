// Moves operands into scratch memory, in the accumulator's type. See Copy.
#pragma once

#include <utility>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Rows as wide as a panel are too short for a loop of their own.
template <int kVectors, class T, class Acc>
bool copy_panel(const T* from, const Copy<Acc>& job) {
  if (job.columns != kVectors * kLanes<Acc>) {
    if constexpr (kVectors > 1) return copy_panel<kVectors - 1>(from, job);
    return false;
  }
  Acc* to = job.target;
  for (int64_t r = 0; r < job.rows; ++r) {
    JAXCONV_UNROLL
    for (int c = 0; c < kVectors * kLanes<Acc>; c += kLanes<Acc>) {
      store(to + r * job.target_pitch + c, load(from + r * job.row_pitch + c));
    }
  }
  return true;
}

template <class T, class Acc>
void copy_rows(const T* source, Copy<Acc> job) {
  if (copy_panel<kMaxVectors>(source, job)) return;
  if (job.row_pitch == job.columns && job.target_pitch == job.columns) {
    job.columns *= job.rows;
    job.rows = 1;
  }
  const int64_t last = job.columns - kLanes<Acc>;
  // The hardware does not foresee the hop from a part of one row to the next.
  const int64_t ahead = 6 * job.row_pitch;
  for (int64_t r = 0; r < job.rows; ++r) {
    const T* from = source + r * job.row_pitch;
    Acc* to = job.target + r * job.target_pitch;
    for (int64_t c = 0; c < last; c += kLanes<Acc>) {
      __builtin_prefetch(from + ahead + c);
      store(to + c, load(from + c));
    }
    if (last >= 0) {
      store(to + last, load(from + last));  // it may overlap the vector before
    } else if constexpr (std::is_same_v<T, Acc> && kHasMasks) {
      write_first(to, read_first<Vector<Acc>>(from, job.columns), job.columns);
    } else {
      for (int64_t c = 0; c < job.columns; ++c) to[c] = widen(from[c]);
    }
  }
}

// Whether it could: the picks of this vector of columns must lie within two vectors of the source.
template <class T, class Acc>
bool shuffle_picks(const T* source, const Copy<Acc>& job, int64_t column, int64_t row_end) {
  constexpr int kWidth = kLanes<Acc>;
  const int64_t* picks = job.picks + column;
  int64_t least = picks[0];
  int64_t greatest = picks[0];
  for (int lane = 1; lane < kWidth; ++lane) {
    least = picks[lane] < least ? picks[lane] : least;
    greatest = picks[lane] > greatest ? picks[lane] : greatest;
  }
  const int64_t span = greatest - least < kWidth ? kWidth : 2 * kWidth;
  if (greatest >= row_end) row_end = greatest + 1;
  if (greatest - least >= span || row_end < span) return false;

  const int64_t first = least + span <= row_end ? least : row_end - span;
  Indices<Acc> order{};
  for (int lane = 0; lane < kWidth; ++lane) order[lane] = static_cast<int>(picks[lane] - first);
  for (int64_t r = 0; r < job.rows; ++r) {
    const T* from = source + r * job.row_pitch + first;
    store(job.target + r * job.target_pitch + column,
          span == kWidth ? shuffle(load(from), order)
                         : shuffle(load(from), load(from + kWidth), order));
  }
  return true;
}

template <class T, class Acc>
void copy_picks(const T* source, Copy<Acc> job) {
  const int64_t row_end = job.picks[job.columns - 1] + 1;  // the source may end here
  for (int64_t column = 0; column < job.columns; column += kLanes<Acc>) {
    const bool whole = column + kLanes<Acc> <= job.columns;
    if (kVectorBytes > 16 && whole && shuffle_picks(source, job, column, row_end)) continue;
    const int64_t end = whole ? column + kLanes<Acc> : job.columns;
    for (int64_t r = 0; r < job.rows; ++r) {
      const T* from = source + r * job.row_pitch;
      Acc* to = job.target + r * job.target_pitch;
      for (int64_t c = column; c < end; ++c) to[c] = widen(from[job.picks[c]]);
    }
  }
}

// Lanes kFirst onwards of a and b, alternating.
template <int kFirst, class V, int... kLane>
JAXCONV_INLINE V interleave(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return V{(kLane % 2 == 0 ? a : b)[kFirst + kLane / 2]...};
}

// A square of one vector per column. Each round rotates the bits of (vector, lane) by one.
template <class Acc>
JAXCONV_INLINE void transpose_square(const auto& column, Acc* to, int64_t to_pitch) {
  constexpr int kSide = kLanes<Acc>;
  constexpr auto kAll = std::make_integer_sequence<int, kSide>{};
  Vector<Acc> square[kSide];
  JAXCONV_UNROLL
  for (int i = 0; i < kSide; ++i) square[i] = column(i);
  JAXCONV_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    Vector<Acc> next[kSide];
    JAXCONV_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + kSide / 2], kAll);
      next[2 * i + 1] = interleave<kSide / 2>(square[i], square[i + kSide / 2], kAll);
    }
    JAXCONV_UNROLL
    for (int i = 0; i < kSide; ++i) square[i] = next[i];
  }
  JAXCONV_UNROLL
  for (int i = 0; i < kSide; ++i) store(to + i * to_pitch, square[i]);
}

template <class T, class Acc>
void copy_columns(const T* source, Copy<Acc> job) {
  constexpr int kSide = kLanes<Acc>;
  const int64_t square_rows = job.row_pitch == 1 ? job.rows - job.rows % kSide : 0;
  const int64_t square_columns = job.columns - job.columns % kSide;
  for (int64_t c = 0; c < square_columns; c += kSide) {
    for (int64_t r = 0; r < square_rows; r += kSide) {
      const T* const from = source + c * job.column_pitch + r;
      transpose_square([&](int i) { return load(from + i * job.column_pitch); },
                       job.target + r * job.target_pitch + c, job.target_pitch);
    }
  }
  for (int64_t c = 0; c < job.columns; ++c) {
    for (int64_t r = c < square_columns ? square_rows : 0; r < job.rows; ++r) {
      job.target[r * job.target_pitch + c] =
          widen(source[c * job.column_pitch + r * job.row_pitch]);
    }
  }
}

template <class T, class Acc>
void copy_from(const Copy<Acc>& job) {
  // Padding ends on a whole vector, so it is cleared by vectors before the columns land.
  for (int64_t end = job.padded_columns; end > job.columns; end -= kLanes<Acc>) {
    Acc* last = job.target + end - kLanes<Acc>;
    for (int64_t r = 0; r < job.rows; ++r) store(last + r * job.target_pitch, Vector<Acc>{});
  }
  const T* source = static_cast<const T*>(job.source) + job.first;
  if (job.picks) return copy_picks(source, job);
  if (job.column_pitch == 1) return copy_rows(source, job);
  copy_columns(source, job);
}

template <class Acc>
void copy(const Copy<Acc>& job) {
  if constexpr (std::is_same_v<Acc, float>) {
    if (job.type == DType::kBFloat16) return copy_from<BFloat16>(job);
    if (job.type == DType::kFloat16) return copy_from<Float16>(job);
  }
  if constexpr (std::is_integral_v<Acc>) {
    if (job.type == DType::kInt8) return copy_from<int8_t>(job);
  }
  copy_from<Acc>(job);
}

inline void flip_bits(int32_t* values, int64_t count, int32_t mask) {
  int64_t i = 0;
  for (; i + kLanes<int32_t> <= count; i += kLanes<int32_t>)
    store(values + i, load(values + i) ^ mask);
  for (; i < count; ++i) values[i] ^= mask;
}

inline void pair_neighbours(int32_t* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<int32_t>)
    write(values + i, (read<Words>(values + i) & 0xffffU) | read<Words>(values + i + 1) << 16U);
}

// A word that straddles two of the source's is put together from both.
template <class Acc>
void spread_runs(const Spreading<Acc>& description) {
  constexpr int kWidth = kLanes<Acc>;
  const Spreading<Acc> job = description;  // a copy cannot alias the stores
  Words starts{};
  Words masks{};
  int64_t runs = 0;  // in a vector
  for (; (runs + 1) * job.pitch <= kWidth && runs * job.stride + job.bytes <= kVectorBytes;
       ++runs) {
    for (int64_t byte = 0, lane = runs * job.pitch; byte < job.bytes; byte += 4, ++lane) {
      starts[lane] = runs * job.stride + byte;
      masks[lane] = byte + 4 <= job.bytes ? ~0U : ~(~0U << 8 * (job.bytes - byte));
    }
  }
  const Words order = starts / 4;
  const Words shifts = starts % 4 * 8;
  for (int64_t row = 0; row < job.rows; ++row) {
    const int8_t* from = job.source + row * job.source_pitch;
    Acc* to = job.target + row * job.target_pitch;
    for (int64_t left = job.count * job.pitch; left > 0; left -= runs * job.pitch) {
      const Words low = shuffle(read<Words>(from), order) >> shifts;
      const Words high = shuffle(read<Words>(from + 3), order) << (24 - shifts);
      const Words words = (low | high) & masks;
      left < kWidth ? write_first(to, words, left) : write(to, words);
      from += runs * job.stride;
      to += runs * job.pitch;
    }
  }
}

template <class Acc>
void push_terms(const Acc* terms, Acc* packed, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<Acc>) {
    const auto top = read<Words>(terms + i);
    const auto others = read<Words>(packed + i);
    write(packed + i, std::is_integral_v<Acc> ? others >> 8U | top << 24U : others >> 16U | top);
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
