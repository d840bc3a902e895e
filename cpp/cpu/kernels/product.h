// The register tile of a plain matrix product, which needs no tables. See Product.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

template <class Acc, int kRows, int kVectors>
JAXCONV_INLINE void product_tile(const Product<Acc>& job, const Acc* a, Acc* c,
                                 const auto& each_step) {
  static_assert(kRows <= max_rows(JAXCONV_REGISTERS, kVectors));
  const Acc* rows[kRows];
  Vector<Acc> sums[kRows][kVectors];
  JAXCONV_UNROLL
  for (int m = 0; m < kRows; ++m) {
    rows[m] = opaque(a + m * job.a_pitch);
    JAXCONV_UNROLL
    for (int n = 0; n < kVectors; ++n) {
      sums[m][n] = Vector<Acc>{};
      __builtin_prefetch(c + m * job.c_pitch + n * kLanes<Acc>, 1);
    }
  }

  const Acc* b = job.b;
  const int64_t end = job.depth * job.a_step;
  for (int64_t step = 0; step != end; step += job.a_step, b += job.b_pitch) {
    each_step();
    Vector<Acc> weights[kVectors];
    JAXCONV_UNROLL
    for (int n = 0; n < kVectors; ++n) weights[n] = load(b + n * kLanes<Acc>);
    JAXCONV_UNROLL
    for (int m = 0; m < kRows; ++m) {
      JAXCONV_UNROLL
      for (int n = 0; n < kVectors; ++n) sums[m][n] += broadcast(rows[m][step]) * weights[n];
    }
  }

  const int64_t c_pitch = job.c_pitch;
  const bool resume = job.resume;
  JAXCONV_UNROLL
  for (int m = 0; m < kRows; ++m, c += c_pitch) {
    JAXCONV_UNROLL
    for (int n = 0; n < kVectors; ++n) {
      if (resume) sums[m][n] += load(c + n * kLanes<Acc>);
      store(c + n * kLanes<Acc>, sums[m][n]);
    }
  }
}

template <class Acc, int kRows, int kVectors>
void product(const Product<Acc>& job) {
  const auto run = [&](const auto& each_step) __attribute__((always_inline)) {
    for (int64_t row = 0; row < job.tiles * kRows; row += kRows) {
      product_tile<Acc, kRows, kVectors>(job, job.a + row * job.a_pitch, job.c + row * job.c_pitch,
                                         each_step);
    }
  };
  if (!job.ahead) return run([] {});
  const char* ahead = job.ahead;
  run([&, bytes = job.ahead_step] {
    JAXCONV_UNROLL
    for (int line = 0; line < kVectors * kVectorBytes; line += 128)
      __builtin_prefetch(ahead + line / 2, 0, 2);
    ahead += bytes;
  });
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
