// Takes a tile of int32 sums to float32, and perhaps on to bytes, in its registers. See Rescaling.
#pragma once

#include "cpu/kernels/elementary.h"
#include "cpu/kernels/finish.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// x86 is slow to divide. One correction by the exact remainder gives the same bits, as long as
// nothing overflows or underflows.
JAXCONV_INLINE Floats quotient(Floats a, float divisor, [[maybe_unused]] float inverse) {
#if defined(__FMA__) && JAXCONV_VECTOR_BYTES == 64
  const Floats guess = a * inverse;
  return _mm512_fmadd_ps(_mm512_fnmadd_ps(guess, broadcast(divisor), a), broadcast(inverse), guess);
#elif defined(__FMA__) && JAXCONV_VECTOR_BYTES == 32
  const Floats guess = a * inverse;
  return _mm256_fmadd_ps(_mm256_fnmadd_ps(guess, broadcast(divisor), a), broadcast(inverse), guess);
#else
  return a / divisor;
#endif
}

// Each sum becomes the bits of a float32, or a word whose lowest byte is the result. The tile's
// first column is that `channel`.
template <int kRows, int kVectors>
JAXCONV_INLINE void rescale(Vector<int32_t> (&sums)[kRows][kVectors], const Rescaling& job,
                            int64_t channel) {
  Floats reals[kRows][kVectors];
  const auto for_each_real = [&](const auto& visit) __attribute__((always_inline)) {
    for_each_sum<float>(
        reals, [&](Floats& real, int m, int n) { visit(real, sums[m][n / kLanes<float>], n); });
  };
  const auto row = [&](const Factor& factor) __attribute__((always_inline)) {
    return static_cast<const float*>(factor.values) + channel * factor.pitch;
  };
  for_each_real([](Floats& real, auto sum, auto) { real = __builtin_convertvector(sum, Floats); });
  normalise(reals, PerChannel<float>{row(job.scale), row(job.shift)}, 0);
  activate(reals, job.activation, job.leak);
  if (!job.gives_bytes) {
    return for_each_real(
        [](Floats real, auto& sum, auto) { sum = reinterpret<Vector<int32_t>>(real); });
  }
  const auto limit = [&](Floats& real, auto, auto) {
    real = at_most(job.most, at_least(job.least, real));
  };
  const float* const step = row(job.step);
  if (job.inverse_step != 0) {
    for_each_real(limit);
    if (step)
      for_each_real(
          [&](Floats& real, auto, auto) { real = quotient(real, *step, job.inverse_step); });
  } else if (step) {
    for_each_real([&](Floats& real, auto, int64_t at) { real /= load(step + at); });
  }
  for_each_real([](Floats& real, auto, auto) { real = nearest_integer(real); });
  if (const float* zero = row(job.zero))
    for_each_real([&](Floats& real, auto, int64_t at) { real += load(zero + at); });
  if (job.inverse_step == 0) for_each_real(limit);
  // Every CPU converts NaN to a word whose lowest byte is zero.
  for_each_real(
      [&](Floats real, auto& sum, auto) { sum = __builtin_convertvector(real, Vector<int32_t>); });
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
