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

}  // namespace jaxconv::cpu::JAXCONV_ISA
