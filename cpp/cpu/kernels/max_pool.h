// See PoolRow, and core/pooling.h for ties and NaN.
#pragma once

#include "cpu/kernels/row.h"
#include "cpu/kernels/streaming.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Those of a window's taps along the row that are not in the padding.
struct InnerTaps {
  int64_t pixel;  // of the first
  int64_t count;
};

JAXCONV_INLINE InnerTaps inner_taps(const Axis& axis, int64_t output) {
  InnerTaps taps{output * axis.stride - axis.pad, axis.kernel};
  for (; taps.count > 0 && taps.pixel < 0; --taps.count) taps.pixel += axis.dilation;
  while (taps.count > 0 && taps.pixel + (taps.count - 1) * axis.dilation >= axis.input)
    --taps.count;
  return taps;
}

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

// The same offset, for one tap.
JAXCONV_INLINE int64_t tap_offset(const PoolRow& job, int64_t output, int32_t tap) {
  const auto width = static_cast<int32_t>(job.axis.kernel);
  const int64_t source = job.sources[tap / width];
  const int64_t pixel = output * job.axis.stride - job.axis.pad + tap % width * job.axis.dilation;
  return source >= 0 && pixel >= 0 && pixel < job.axis.input ? source + pixel * job.pitch : -1;
}

// The greatest so far. A NaN is noted apart, so that the next value waits for one instruction.
struct Maxima {
  Floats greatest = broadcast(-__builtin_inff());
  Indices<float> has_nan{};

  JAXCONV_INLINE void add(Floats next) {
    greatest = next > greatest ? next : greatest;
    has_nan |= next != next;  // NOLINT(misc-redundant-expression)
  }
  JAXCONV_INLINE Floats result() const {
    return has_nan ? broadcast(__builtin_nanf("")) : greatest;
  }
};

template <class T>
[[gnu::flatten]] void max_pool(const PoolRow& description) {
  const PoolRow job = description;  // a copy cannot alias the stores
  const T* x = static_cast<const T*>(job.x);
  T* y = static_cast<T*>(job.result) + job.target;
  const int64_t step = job.axis.dilation * job.pitch;
  for (int64_t output = 0; output < job.axis.output; ++output, y += job.pitch) {
    const InnerTaps taps = inner_taps(job.axis, output);
    along_row(job.channels, [&](auto part) {
      Maxima maxima;
      for (int64_t row = 0; row < job.source_count; ++row) {
        if (job.sources[row] < 0) continue;
        int64_t offset = job.sources[row] + taps.pixel * job.pitch;
        for (int64_t i = 0; i < taps.count; ++i, offset += step) maxima.add(part.get(x + offset));
      }
      part.put(y, maxima.result());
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
      if constexpr (std::is_same_v<decltype(part), LastVector> && std::is_same_v<T, float>) {
        // Each lane adds to one pixel, which is less work than a part of a vector for each tap.
        if (part.count <= job.axis.kernel * job.source_count) {
          for (int lane = 0; lane < part.count; ++lane) {
            const int64_t offset = tap_offset(job, output, chosen[lane]);
            if (offset >= 0) dx[offset + part.at + lane] += gradient[lane];
          }
          return;
        }
      }
      for_each_in_window(job, output, [&](int32_t tap, int64_t offset) {
        if (offset < 0) return;
        part.put(dx + offset, part.get(dx + offset) + (chosen == tap ? gradient : Floats{}));
      });
    });
  }
}

// The vectors of a plane lie along its rows. Rows that are no multiple of one end with an overlap.
template <class Visit>
JAXCONV_INLINE void along_plane_row(int64_t pixels, const Visit& visit) {
  constexpr int kWidth = kLanes<float>;
  if (pixels < kWidth) return along_row(pixels, visit);
  for (int64_t at = 0; at < pixels - kWidth; at += kWidth) visit(WholeVector{at});
  visit(WholeVector{pixels - kWidth});
}

// It goes down the columns, along the line that those give, and then picks by the stride.
template <class T>
[[gnu::flatten]] void max_pool_plane(const PoolRow& description) {
  constexpr int kWidth = kLanes<float>;
  const PoolRow job = description;
  const Axis& axis = job.axis;
  float* const line = job.line;  // from the first window's first tap on
  const int64_t starts = (axis.output - 1) * axis.stride + 1;
  const int64_t span = starts + (axis.kernel - 1) * axis.dilation;
  const int64_t begin = axis.pad < 0 ? 0 : axis.pad < span ? axis.pad : span;
  const int64_t reached = axis.pad + axis.input < span ? axis.pad + axis.input : span;
  const int64_t end = reached < begin ? begin : reached;

  for (int64_t at = 0; at < begin; ++at) line[at] = -__builtin_inff();
  for (int64_t at = end; at < span; ++at) line[at] = -__builtin_inff();
  along_plane_row(end - begin, [&](auto part) {
    Maxima maxima;
    for (int64_t row = 0; row < job.source_count; ++row) {
      if (job.sources[row] < 0) continue;
      maxima.add(part.get(static_cast<const T*>(job.x) + job.sources[row] + begin - axis.pad));
    }
    part.put(line + begin, maxima.result());
  });

  for (int64_t at = 0; at < starts; at += kWidth) {
    Maxima maxima;
    for (int64_t i = 0; i < axis.kernel; ++i) maxima.add(load(line + at + i * axis.dilation));
    store(line + at, maxima.result());
  }

  if (axis.stride == 2) {
    Indices<float> even{};
    JAXCONV_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) even[lane] = 2 * lane;
    for (int64_t at = 0; at < axis.output; at += kWidth) {
      store(line + at, shuffle(load(line + 2 * at), load(line + 2 * at + kWidth), even));
    }
  }
  for (int64_t at = 1; axis.stride > 2 && at < axis.output; ++at) line[at] = line[at * axis.stride];
  T* const y = static_cast<T*>(job.result) + job.target;
  along_plane_row(axis.output, [&](auto part) { part.put(y, part.get(line)); });
}

template <class T>
[[gnu::flatten]] void max_pool_plane_gradient(const PoolRow& description) {
  const PoolRow job = description;
  const Axis& axis = job.axis;
  const T* x = static_cast<const T*>(job.x);
  const T* dy = static_cast<const T*>(job.dy) + job.target;
  T* dx = static_cast<T*>(job.result);
  const auto get = [](const T* from) {
    if constexpr (std::is_same_v<T, float>) return *from;
    return LastVector{0, 1}.get(from)[0];
  };
  for (int64_t output = 0; output < axis.output; ++output) {
    float held = -__builtin_inff();
    int64_t chosen = -1;
    for_each_in_window(job, output, [&](int32_t tap, int64_t offset) {
      const float next = offset < 0 ? -__builtin_inff() : get(x + offset);
      const bool moves_on = tap == 0 || !(held >= next);
      chosen = moves_on ? offset : chosen;
      held = moves_on ? next : held;
    });
    if (chosen < 0) continue;
    LastVector{0, 1}.put(dx + chosen, broadcast(get(dx + chosen) + get(dy + output)));
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
