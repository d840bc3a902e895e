// Takes a tile of int32 sums to float32, and perhaps on to bytes, in its registers. See Rescaler.
#pragma once

#include "cpu/kernels/elementary.h"
#include "cpu/kernels/finish.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Each sum becomes the bits of a float32, or a word whose lowest byte is the result. The tile's
// first column is that `channel`.
template <int kRows, int kVectors>
JAXCONV_INLINE void rescale(Vector<int32_t> (&sums)[kRows][kVectors], const Rescaler& job,
                            int64_t channel) {
  Floats reals[kRows][kVectors];
  const auto for_each_real = [&](const auto& visit) __attribute__((always_inline)) {
    for_each_sum<float>(reals, [&](Floats& real, int m, int n) {
      visit(real, sums[m][n / kLanes<float>], channel + n);
    });
  };
  for_each_real([](Floats& real, auto sum, auto) { real = __builtin_convertvector(sum, Floats); });
  normalise(reals, PerChannel<float>{job.scale, job.shift}, channel);
  activate(reals, job.activation, job.leak);
  if (!job.gives_bytes) {
    return for_each_real(
        [](Floats real, auto& sum, auto) { sum = reinterpret<Vector<int32_t>>(real); });
  }
  if (const float* step = job.step)
    for_each_real([&](Floats& real, auto, int64_t at) { real /= load(step + at); });
  for_each_real([](Floats& real, auto, auto) { real = nearest_integer(real); });
  if (const float* zero = job.zero)
    for_each_real([&](Floats& real, auto, int64_t at) { real += load(zero + at); });
  // Every CPU converts NaN to a word whose lowest byte is zero.
  for_each_real([&](Floats real, auto& sum, auto) {
    sum = __builtin_convertvector(at_most(job.most, at_least(job.least, real)), Vector<int32_t>);
  });
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
