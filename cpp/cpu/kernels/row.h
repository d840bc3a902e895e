// Walks a row a vector at a time, without touching memory beyond its end.
#pragma once

#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

struct WholeVector {
  int64_t at;

  template <class T>
  JAXCONV_INLINE Floats get(const T* row) const {
    return load(row + at);
  }
  template <class T>
  JAXCONV_INLINE void put(T* row, Floats value) const {
    store(row + at, value);
  }
  JAXCONV_INLINE static Floats inside(Floats value) { return value; }
};

// The lanes beyond the row read as zero.
struct LastVector {
  static constexpr int kWidth = kLanes<float>;
  static constexpr float kLane[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  int64_t at;
  int64_t count;

  template <class T>
  JAXCONV_INLINE Floats get(const T* row) const {
    T lanes[kWidth] = {};
    // Loading a vector that was just stored in pieces would wait for them to reach the cache.
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
    const auto bits = static_cast<uint16_t>((1U << count) - 1);
    if constexpr (sizeof(T) == 4) write(lanes, _mm512_maskz_loadu_epi32(bits, row + at));
    if constexpr (sizeof(T) == 2) write(lanes, _mm256_maskz_loadu_epi16(bits, row + at));
#else
#if defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
    if constexpr (std::is_same_v<T, float>)
      return _mm256_maskload_ps(row + at, reinterpret<__m256i>(mask()));
#endif
    copy_few<kWidth>(row + at, lanes, count);
#endif
    return load(lanes);
  }
  template <class T>
  JAXCONV_INLINE void put(T* row, Floats value) const {
    T lanes[kWidth];
    store(lanes, value);
    copy_few<kWidth>(lanes, row + at, count);
  }
  JAXCONV_INLINE Floats inside(Floats value) const { return mask() ? value : Floats{}; }

  JAXCONV_INLINE Indices<float> mask() const { return load(kLane) < static_cast<float>(count); }
};

template <class Visit>
JAXCONV_INLINE void along_row(int64_t columns, const Visit& visit) {
  int64_t at = 0;
  for (; at + kLanes<float> <= columns; at += kLanes<float>) visit(WholeVector{at});
  if (at < columns) visit(LastVector{at, columns - at});
}

JAXCONV_INLINE void accumulate(float* sums, Floats terms) { store(sums, load(sums) + terms); }

}  // namespace jaxconv::cpu::JAXCONV_ISA
