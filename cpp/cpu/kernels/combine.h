// A weighted sum of a few rows, read where they are. See Combination.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

template <class T, class Acc, int kTerms>
void combine(const Combination<Acc>& description) {
  constexpr int kWidth = kLanes<Acc>;
  const Combination<Acc> job = description;  // a copy cannot alias the stores
  const auto add = [&](int64_t at, const auto& vector_of) __attribute__((always_inline)) {
    Vector<Acc> sum{};
    JAXCONV_UNROLL
    for (int i = 0; i < kTerms; ++i) {
      sum += job.factors[i] * vector_of(static_cast<const T*>(job.rows[i]) + at);
    }
    store(job.sums + at, job.resume ? sum + load(job.sums + at) : sum);
  };
  const int64_t ragged = job.columns % kWidth;
  const int64_t whole = job.columns - ragged;
  for (int64_t at = 0; at < whole; at += kWidth) add(at, [](const T* from) { return load(from); });
  if (ragged == 0) return;
  add(whole, [&](const T* from) {
    T last[kWidth];
    write(last, read_first<Bits<T, kWidth>>(from, ragged));
    return load(last);
  });
}

inline void sum_columns(const int8_t* first, int64_t pitch, int64_t rows, int64_t columns,
                        int32_t* sums) {
  constexpr int64_t kRows = 16;  // whose lines then stay in L1
  const int64_t whole = columns - columns % kLanes<int32_t>;
  for (int64_t row = 0; row < rows; row += kRows) {
    const int64_t end = row + kRows < rows ? row + kRows : rows;
    for (int64_t c = 0; c < whole; c += kLanes<int32_t>) {
      Vector<int32_t> sum = row == 0 ? Vector<int32_t>{} : load(sums + c);
      for (int64_t r = row; r < end; ++r) sum += load(first + r * pitch + c);
      store(sums + c, sum);
    }
    for (int64_t c = whole; c < columns; ++c) {
      int32_t sum = row == 0 ? 0 : sums[c];
      for (int64_t r = row; r < end; ++r) sum += first[r * pitch + c];
      sums[c] = sum;
    }
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
