// The depthwise tile that loads each source vector once for all the taps of a segment. See Sweep.
#pragma once

#include "cpu/kernels/dot_products.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rescale.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// How a tile reads pixels of the type T, and multiplies them.
template <class T>
struct Terms {
  JAXCONV_INLINE static auto start(const auto& /*job*/, const auto* filter) {
    return decltype(load(filter)){};
  }
  JAXCONV_INLINE static auto pixel(const auto& /*job*/, const void* const* at, int64_t channel) {
    if constexpr (std::is_same_v<T, uint8_t>) {
      return load(static_cast<const int8_t*>(*at) + channel) ^ INT8_MIN;  // See Fill.
    } else {
      return load(static_cast<const T*>(*at) + channel);
    }
  }
  JAXCONV_INLINE static auto weight(const auto* at) {
    if constexpr (std::is_integral_v<T> && kMultipliesHalves) {
      return load(at) & 0xffff;  // The upper half of a pixel must not count.
    } else {
      return load(at);
    }
  }
  JAXCONV_INLINE static auto add(auto sums, auto a, auto b) { return add_product(sums, a, b); }
};

struct FourRows;

template <>
struct Terms<FourRows> {
  using Sums = Vector<int32_t>;

  JAXCONV_INLINE static Sums start(const Sweep<int32_t>& job, const int32_t* filter) {
    return load(filter + job.turn_pitch - kLanes<int32_t>);
  }
  JAXCONV_INLINE static Sums pixel(const Sweep<int32_t>& job, const void* const* at,
                                   int64_t channel) {
    return load_four_rows(at, job.row_slots, channel) ^ job.flipped_bits;
  }
  JAXCONV_INLINE static Sums weight(const int32_t* at) { return load(at); }
  JAXCONV_INLINE static Sums add(Sums sums, Sums a, Sums b) { return add_dot_products(sums, a, b); }
};

// The last vector overlaps the one before it, so that it ends with the channels.
template <class Acc>
JAXCONV_INLINE int64_t vector_start(int64_t next, int64_t channels) {
  return next + kLanes<Acc> <= channels ? next : channels - kLanes<Acc>;
}

inline void pack_rows(const RowPacking& description) {
  const RowPacking job = description;  // a copy cannot alias the stores
  const auto offset = reinterpret<Vector<int32_t>>(Words{} + (kOffsetsBytes ? 0x80808080 : 0));
  int32_t* to = job.target;
  for (int64_t next = 0; next < job.channels; next += kLanes<int32_t>) {
    const int64_t channel = vector_start<int32_t>(next, job.channels);
    Vector<int32_t> excess{};
    for (int64_t word = 0; word < job.words; ++word, to += kLanes<int32_t>) {
      const Vector<int32_t> weights = load_four_rows(job.taps + 4 * word, 1, channel);
      if (word < job.line_words) excess = add_dot_products(excess, offset, weights);
      store(to, weights);
    }
    store(to, -excess);
    to += kLanes<int32_t>;
  }
}

// Calls term(position, tap, source vector) for every term of a segment.
template <class T, int kStride, int kRows, int kWidth, class Term>
JAXCONV_INLINE void for_each_term(const auto& job, const void* const* pixels, int64_t channel,
                                  const Term& term) {
  pixels = opaque(pixels);  // or the loads that all widths share are hoisted, and spill
  JAXCONV_UNROLL
  for (int i = 0; i < (kRows - 1) * kStride + kWidth; ++i) {
    if (i % kStride >= kWidth) continue;
    const auto value = in_register(Terms<T>::pixel(job, pixels + i, channel));
    JAXCONV_UNROLL
    for (int tap = 0; tap < kWidth; ++tap) {
      if (i >= tap && (i - tap) % kStride == 0 && (i - tap) / kStride < kRows) {
        term((i - tap) / kStride, tap, value);
      }
    }
  }
}

// Calls body.operator()<width>(segment) for the segments that reach beyond the padding.
template <int kStride, int kRows, class Acc, class Body>
JAXCONV_INLINE void for_each_segment(const Sweep<Acc>& job, int64_t at, const Body& body) {
  static_assert(kMaxSegmentTaps == 7);
  for (const Segment* segment = job.segments; segment != job.segments_end; ++segment) {
    if (at >= segment->end || at + int64_t{kRows - 1} * kStride < segment->begin) continue;
    switch (segment->taps) {
      case 1: body.template operator()<1>(*segment); break;
      case 2: body.template operator()<2>(*segment); break;
      case 3: body.template operator()<3>(*segment); break;
      case 4: body.template operator()<4>(*segment); break;
      case 5: body.template operator()<5>(*segment); break;
      case 6: body.template operator()<6>(*segment); break;
      default: body.template operator()<7>(*segment);
    }
  }
}

// Calls body(channel, filter) for each vector of channels. A tile touches short pieces of many
// pixels, which the hardware does not foresee, so the next tile's memory is fetched meanwhile.
template <class Acc, class Body>
JAXCONV_INLINE void for_each_vector(const Sweep<Acc>& job, int64_t tile, const Body& body) {
  Acc* filter = job.filter;
  for (int64_t next = 0, n = 0; next < job.channels; next += kLanes<Acc>, ++n) {
    for (int i = 0; i < job.stream_count; ++i) {
      const Stream& stream = job.streams[i];
      const char* const start = stream.start + tile * stream.tile_bytes + n * stream.bytes;
      for (int64_t byte = 0; byte < stream.bytes; byte += 64) __builtin_prefetch(start + byte);
    }
    body(vector_start<Acc>(next, job.channels), filter);
    filter += job.turns * job.turn_pitch;
  }
}

// Calls body(filter) for each turn, with `values` moved down a lane within their groups each time.
template <class Acc, int kRows, class Body>
JAXCONV_INLINE void for_each_turn(const Sweep<Acc>& job, const Indices<Acc>* order, Acc* filter,
                                  Vector<Acc> (&values)[kRows], const Body& body) {
  for (int64_t turn = 0; turn < job.turns; ++turn, filter += job.turn_pitch) {
    if (job.turns > 1) {
      const Indices<Acc> next = *opaque(order);  // the segments need every register
      JAXCONV_UNROLL
      for (int m = 0; m < kRows; ++m) values[m] = shuffle(values[m], next);
    }
    body(filter);
  }
}

template <class Acc>
JAXCONV_INLINE Indices<Acc> next_in_group(int64_t group) {
  Indices<Acc> lanes{};
  JAXCONV_UNROLL
  for (int lane = 0; lane < kLanes<Acc>; ++lane) lanes[lane] = lane;
  const int mask = static_cast<int>(group) - 1;
  return (lanes & ~mask) | ((lanes + 1) & mask);
}

template <class T, int kWidth, class Acc>
JAXCONV_INLINE void load_taps(const Acc* taps, Vector<Acc> (&weights)[kWidth]) {
  taps = opaque(taps);
  JAXCONV_UNROLL
  for (int tap = 0; tap < kWidth; ++tap) weights[tap] = Terms<T>::weight(taps + tap * kLanes<Acc>);
}

// The sums are those of each line in turn. Only a tile that `kMayBeLow` gets fewer positions than
// it has rows.
template <class T, int kRows, bool kMayBeLow, class Acc, int kSums>
JAXCONV_INLINE void finish_tile(const Sweep<Acc>& job, Vector<Acc> (&sums)[kSums], int64_t tile,
                                int64_t channel) {
  using Result = std::conditional_t<std::is_integral_v<Acc>, Acc, T>;
  const int64_t first = tile * job.positions * job.target_pitch + channel;
  Vector<Acc> column[kSums][1];
  JAXCONV_UNROLL
  for (int m = 0; m < kSums; ++m) column[m][0] = sums[m];
  const auto store_all = [&](auto* array, const auto& put) {
    JAXCONV_UNROLL
    for (int line = 0; line < kSums / kRows; ++line) {
      auto* to = array + first + line * job.line_pitch;
      JAXCONV_UNROLL
      for (int m = 0; m < kRows; ++m, to = opaque(to + job.target_pitch)) {
        if (!kMayBeLow || m < job.positions) put(to, column[line * kRows + m][0]);
      }
    }
  };
  const auto plainly = [](auto* to, Vector<Acc> value) { store(to, value); };
  if (job.sums) return store_all(job.sums, plainly);
  normalise(column, job.per_channel, channel);
  activate(column, job.activation, job.leak);
  if constexpr (std::is_integral_v<Acc>) {
    if (const Rescaling* rescaling = job.per_channel.rescaling) {
      rescale(column, *rescaling, job.per_channel.first + channel);
      if (rescaling->gives_bytes) return store_all(static_cast<int8_t*>(job.target), plainly);
    }
  }
  auto* const target = static_cast<Result*>(job.target);
  if (!std::is_same_v<Result, BFloat16> || !job.has_pairs) return store_all(target, plainly);
  store_all(target, [](auto* to, Vector<Acc> value) { store_as_with_pairs(to, value); });
}

template <class T, class Acc, int kStride, int kRows>
JAXCONV_INLINE void slide_tile(const Sweep<Acc>& job, const Indices<Acc>& order, int64_t tile) {
  const int64_t at = job.at + tile * job.positions * kStride;
  for_each_vector(job, tile, [&](int64_t channel, Acc* filters) {
    Vector<Acc> sums[kRows];
    JAXCONV_UNROLL
    for (int m = 0; m < kRows; ++m) sums[m] = Terms<T>::start(job, filters);
    for_each_turn(job, &order, filters, sums, [&](const Acc* filter) {
      for_each_segment<kStride, kRows>(job, at, [&]<int kWidth>(const Segment& segment) {
        Vector<Acc> weights[kWidth];
        load_taps<T>(filter + segment.tap * kLanes<Acc>, weights);
        for_each_term<T, kStride, kRows, kWidth>(
            job, segment.pixels + at, channel, [&](int m, int tap, Vector<Acc> value) {
              sums[m] = in_register(Terms<T>::add(sums[m], value, weights[tap]));
            });
      });
    });
    finish_tile<T, kRows, kRows == kMinSlidingRows>(job, sums, tile, channel);
  });
}

template <class T, class Acc, int kStride, int kRows, int kWidth>
JAXCONV_INLINE void slide_two_lines(const Sweep<Acc>& job, const Indices<Acc>& order,
                                    int64_t tile) {
  const int64_t at = job.at + tile * job.positions * kStride;
  for_each_vector(job, tile, [&](int64_t channel, Acc* filters) {
    Vector<Acc> sums[2 * kRows];
    JAXCONV_UNROLL
    for (int m = 0; m < 2 * kRows; ++m) sums[m] = Terms<T>::start(job, filters);
    for_each_turn(job, &order, filters, sums, [&](const Acc* filter) {
      const Segment* segment = job.segments;
      const auto add_until = [&]<int... kLine>(const Segment* end) {
        for (; segment != end; ++segment) {
          Vector<Acc> weights[2][kWidth];
          (load_taps<T>(filter + (segment->tap - kLine * job.lower_taps) * kLanes<Acc>,
                        weights[kLine]),
           ...);
          for_each_term<T, kStride, kRows, kWidth>(
              job, segment->pixels + at, channel, [&](int m, int tap, Vector<Acc> value) {
                const auto add = [&](Vector<Acc>& sum, Vector<Acc> weight) {
                  sum = in_register(Terms<T>::add(sum, value, weight));
                };
                (add(sums[kLine * kRows + m], weights[kLine][tap]), ...);
              });
        }
      };
      constexpr bool kSharesAll = std::is_same_v<T, FourRows>;
      if constexpr (!kSharesAll) add_until.template operator()<0>(job.lower_begin);
      add_until.template operator()<0, 1>(job.upper_end);
      if constexpr (!kSharesAll) add_until.template operator()<1>(job.segments_end);
    });
    finish_tile<T, kRows, kRows == kMinTwoLineRows>(job, sums, tile, channel);
  });
}

template <class T, class Acc, int kStride, int kRows, int kWidth>
[[gnu::flatten]] void sliding_two_lines(const Sweep<Acc>& description) {
  const Sweep<Acc> job = description;  // a copy cannot alias the stores
  const Indices<Acc> order = next_in_group<Acc>(job.turns);
  for (int64_t tile = 0; tile < job.tiles; ++tile)
    slide_two_lines<T, Acc, kStride, kRows, kWidth>(job, order, tile);
}

template <class T, class Acc, int kStride, int kRows>
[[gnu::flatten]] void sliding(const Sweep<Acc>& description) {
  const Sweep<Acc> job = description;  // a copy cannot alias the stores
  const Indices<Acc> order = next_in_group<Acc>(job.turns);
  for (int64_t tile = 0; tile < job.tiles; ++tile)
    slide_tile<T, Acc, kStride, kRows>(job, order, tile);
}

template <class T, class Acc, int kStride, int kRows>
[[gnu::flatten]] void sliding_gradient(const Sweep<Acc>& description) {
  const Sweep<Acc> job = description;
  const Indices<Acc> order = next_in_group<Acc>(job.turns);
  for_each_vector(job, 0, [&](int64_t channel, Acc* filters) {
    Vector<Acc> dy[kRows];
    JAXCONV_UNROLL
    for (int m = 0; m < kRows; ++m) {
      dy[m] = kRows > kMinSlidingRows || m < job.positions
                  ? load(static_cast<const T*>(job.target) + m * job.target_pitch + channel)
                  : Vector<Acc>{};
    }
    for_each_turn(job, &order, filters, dy, [&](Acc* filter) {
      for_each_segment<kStride, kRows>(job, job.at, [&]<int kWidth>(const Segment& segment) {
        Acc* const taps = opaque(filter + segment.tap * kLanes<Acc>);
        Vector<Acc> sums[kWidth];
        JAXCONV_UNROLL
        for (int tap = 0; tap < kWidth; ++tap) sums[tap] = load(taps + tap * kLanes<Acc>);
        for_each_term<T, kStride, kRows, kWidth>(
            job, segment.pixels + job.at, channel, [&](int m, int tap, Vector<Acc> value) {
              sums[tap] = in_register(sums[tap] + value * dy[m]);
            });
        JAXCONV_UNROLL
        for (int tap = 0; tap < kWidth; ++tap) store(taps + tap * kLanes<Acc>, sums[tap]);
      });
    });
  });
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
