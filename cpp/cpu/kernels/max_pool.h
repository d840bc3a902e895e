// See PoolRow, and core/pooling.h for ties and NaN.
#pragma once

#include "cpu/kernels/row.h"
#include "cpu/kernels/streaming.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Calls visit(tap, offset in x) in row-major order. The offset is negative in the padding.
template <class Visit>
JAXCONV_INLINE void for_each_in_window(const PoolRow& job, int64_t output, const Visit& visit) {
  const int64_t first = output * job.axis.stride - job.axis.pad;
  int32_t tap = 0;
  for (int64_t row = 0; row < job.source_count; ++row) {
    const int64_t source = job.sources[row];
    for (int64_t i = 0, pixel = first; i < job.axis.kernel; ++i, pixel += job.axis.dilation) {
      const bool exists = source >= 0 && pixel >= 0 && pixel < job.axis.input;
      visit(tap++, exists ? source + pixel * job.pitch : -1);
    }
  }
}

template <class T>
[[gnu::flatten]] void max_pool(const PoolRow& description) {
  const PoolRow job = description;  // a copy cannot alias the stores
  const T* x = static_cast<const T*>(job.x);
  T* y = static_cast<T*>(job.result) + job.target;
  for (int64_t output = 0; output < job.axis.output; ++output, y += job.pitch) {
    along_row(job.channels, [&](auto part) {
      Floats held = broadcast(-__builtin_inff());
      for_each_in_window(job, output, [&](int32_t /*tap*/, int64_t offset) {
        if (offset < 0) return;
        const Floats next = part.get(x + offset);
        const Floats greater = next > held ? next : held;
        held = next == next ? greater : next;  // NOLINT(misc-redundant-expression): not NaN
      });
      part.put(y, held);
    });
  }
}

template <class T>
[[gnu::flatten]] void max_pool_gradient(const PoolRow& description) {
  const PoolRow job = description;
  const T* x = static_cast<const T*>(job.x);
  const T* dy = static_cast<const T*>(job.dy) + job.target;
  T* dx = static_cast<T*>(job.result);
  for (int64_t output = 0; output < job.axis.output; ++output, dy += job.pitch) {
    along_row(job.channels, [&](auto part) {
      Floats held = broadcast(-__builtin_inff());
      Indices<float> chosen{};
      for_each_in_window(job, output, [&](int32_t tap, int64_t offset) {
        const Floats next = offset < 0 ? broadcast(-__builtin_inff()) : part.get(x + offset);
        chosen = held >= next ? chosen : broadcast(tap);
        held = held >= next ? held : next;
      });
      const Floats gradient = part.get(dy);
      for_each_in_window(job, output, [&](int32_t tap, int64_t offset) {
        if (offset < 0) return;
        part.put(dx + offset, part.get(dx + offset) + (chosen == tap ? gradient : Floats{}));
      });
    });
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
