// The register tile of the implicit algorithms, which finds its operands through tables. See Tile.
#pragma once

#include "cpu/kernels/dot_products.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rescale.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

template <Lanes kKind, int kSteps, class Acc>
JAXCONV_INLINE Vector<Acc> operand(const Acc* at, int n) {
  if constexpr (kKind == Lanes::kOutputs) return repeated<kSteps>(at);
  return load(kKind == Lanes::kGroups ? at + n * kLanes<Acc> : at);
}

// The instruction sets that pack terms may also round float32 to bfloat16 in one instruction.
template <class Acc>
inline constexpr bool kRoundsInOneStep = kPacksTerms<Acc> && std::is_same_v<Acc, float>;

// Which of a call's tiles is at hand.
struct Place {
  int64_t row;
  int64_t panel;
};

// `Result` is the accumulator's type, unless the tile rounds or gives bytes.
template <Lanes kKind, class Result, class Acc, class Sum, int kRows, int kVectors>
JAXCONV_INLINE void write_tile(const Tile<Acc>& tile, Sum (&sums)[kRows][kVectors],
                               const int64_t* offsets, int64_t column) {
  constexpr int kWidth = kWidthOf<Sum, Acc>;
  Result* const result = static_cast<Result*>(tile.result) + column;
  const int64_t pitch = kKind == Lanes::kPositions ? tile.plane_pitch : kWidth;
  const int64_t last_lanes = kWidth - tile.missing_lanes;
  const auto put = [](Result* to, Sum sum) __attribute__((always_inline)) {
    if constexpr (std::is_same_v<Result, Acc>) {
      write(to, sum);
    } else {
      store_as_with_pairs(to, sum);
    }
  };
  JAXCONV_UNROLL
  for (int m = 0; m < kRows; ++m) {
    Result* const row = result + offsets[m];
    JAXCONV_UNROLL
    for (int n = 0; n < kVectors; ++n) {
      if constexpr (kHasMasks && broadcasts(kKind)) {
        if (n + 1 == kVectors) {
          Result last[kWidth];
          put(last, sums[m][n]);
          write_first(row + n * pitch, read<Bits<Result, kWidth>>(last), last_lanes);
          continue;
        }
      }
      put(row + n * pitch, sums[m][n]);
    }
  }
}

// `Sum` is a vector or a scalar.
template <Lanes kKind, class Acc, class Sum, int kRows, int kVectors>
JAXCONV_INLINE void store_tile(const Tile<Acc>& tile, Sum (&sums)[kRows][kVectors], Place place) {
  constexpr int kWidth = kWidthOf<Sum, Acc>;
  constexpr int kColumns = kVectors * kWidth;
  const auto kept = [&] {
    return tile.sums + place.panel * tile.sums_pitch + place.row * kColumns;
  };
  if (tile.resume) {
    const Acc* const from = kept();
    for_each_sum<Acc>(sums,
                      [&](Sum& sum, int m, int n) { sum += read<Sum>(from + m * kColumns + n); });
  }
  if (!tile.result) {
    Acc* const to = kept();
    return for_each_sum<Acc>(sums,
                             [&](Sum& sum, int m, int n) { write(to + m * kColumns + n, sum); });
  }
  const int64_t column = place.panel * kColumns;
  const int64_t* const offsets = tile.result_rows + place.row;
  normalise(sums, tile.per_channel, column);
  if constexpr (kKind == Lanes::kOutputs) {
    if (const Acc* residual = tile.residual) {
      for_each_sum<Acc>(sums, [&](Sum& sum, int m, int n) {
        const Acc* const from = residual + offsets[m] + column + n;
        const bool is_masked = kHasMasks && n + kWidth == kColumns;
        sum += is_masked ? read_first<Sum>(from, kWidth - tile.missing_lanes) : read<Sum>(from);
      });
    }
  }
  activate(sums, tile.activation, tile.leak);
  if constexpr (broadcasts(kKind) && kRoundsInOneStep<Acc>) {
    if (tile.rounds) return write_tile<kKind, BFloat16>(tile, sums, offsets, column);
  } else if constexpr (broadcasts(kKind) && std::is_integral_v<Acc>) {
    if (const Rescaling* rescaling = tile.per_channel.rescaling) {
      rescale(sums, *rescaling, tile.per_channel.first + column);
      if (rescaling->gives_bytes) return write_tile<kKind, int8_t>(tile, sums, offsets, column);
    }
  }
  write_tile<kKind, Acc>(tile, sums, offsets, column);
}

// Adds neighbouring lanes, those of a and then those of b.
template <class Acc, int... kLane>
JAXCONV_INLINE Vector<Acc> sums_of_neighbours(Vector<Acc> a, Vector<Acc> b,
                                              std::integer_sequence<int, kLane...> /*lanes*/) {
  return shuffle(a, b, Indices<Acc>{2 * kLane...}) + shuffle(a, b, Indices<Acc>{2 * kLane + 1 ...});
}

// It takes `kSteps` at once.
template <class Acc, Lanes kKind, int kRows, int kVectors, int kSteps>
JAXCONV_INLINE void multiply_tile(const Tile<Acc>& tile, Place place, Prefetches& ahead) {
  const Acc* rows[kRows];
  JAXCONV_UNROLL
  for (int m = 0; m < kRows; ++m) rows[m] = opaque(tile.a + tile.rows[place.row + m]);
  Vector<Acc> sums[kRows][kVectors];
  JAXCONV_UNROLL
  for (int m = 0; m < kRows; ++m) {
    JAXCONV_UNROLL
    for (int n = 0; n < kVectors; ++n) sums[m][n] = Vector<Acc>{};
  }

  const Acc* b = tile.b + place.panel * tile.panel_pitch;
  const int64_t* const end = tile.steps + tile.depth;
  const int64_t* step = tile.steps;
  const int64_t b_pitch = tile.b_pitch;
  const auto take_step = [&]() __attribute__((always_inline)) {
    Vector<Acc> weights[kVectors];
    JAXCONV_UNROLL
    for (int n = 0; n < kVectors; ++n) {
      weights[n] = kKind == Lanes::kPositions ? broadcast(b[n]) : load(b + n * kLanes<Acc>);
    }
    JAXCONV_UNROLL
    for (int m = 0; m < kRows; ++m) {
      JAXCONV_UNROLL
      for (int n = 0; n < kVectors; ++n) {
        if constexpr (kKind == Lanes::kPacked) {
          sums[m][n] =
              add_dot_products(sums[m][n], packed_words<kSteps>(rows[m] + *step), weights[n]);
        } else if constexpr (kKind == Lanes::kPositions) {
          sums[m][n] = add_product(sums[m][n], load(rows[m] + *step), weights[n]);
        } else {
          sums[m][n] += operand<kKind, kSteps>(rows[m] + *step, n) * weights[n];
        }
      }
    }
    step += kSteps;
    b += kSteps * b_pitch;
  };
  while (step != end) {
    const int64_t* pause = end;
    if (ahead.count > 0) {
      --ahead.count;
      const char* const piece = *ahead.pieces++;
      JAXCONV_UNROLL
      for (int byte = 0; byte < kPrefetchBytes; byte += 64) __builtin_prefetch(piece + byte, 0, 2);
      if (end - step > ahead.period) pause = step + ahead.period;
    }
    // A step of one vector is so short that the loop's own instructions would count.
    if constexpr (kVectors == 1 && broadcasts(kKind)) {
      while (pause - step >= int64_t{4} * kSteps)
        take_step(), take_step(), take_step(), take_step();
    }
    while (step < pause) take_step();
  }

  if constexpr (kKind == Lanes::kReduction) {
    Acc totals[kRows][kVectors];
    JAXCONV_UNROLL
    for (int m = 0; m < kRows; ++m) {
      JAXCONV_UNROLL
      for (int n = 0; n < kVectors; ++n) totals[m][n] = sum_of_lanes<Acc>(sums[m][n]);
    }
    store_tile<kKind>(tile, totals, place);
  } else if constexpr (kSteps == 2) {
    constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<Acc>>{};
    Vector<Acc> totals[kRows][(kVectors + 1) / 2];
    JAXCONV_UNROLL
    for (int m = 0; m < kRows; ++m) {
      JAXCONV_UNROLL
      for (int n = 0; n < kVectors; n += 2) {
        const Vector<Acc> next = n + 1 < kVectors ? sums[m][n + 1] : Vector<Acc>{};
        totals[m][n / 2] = sums_of_neighbours<Acc>(sums[m][n], next, kEachLane);
      }
    }
    store_tile<kKind>(tile, totals, place);
  } else {
    store_tile<kKind>(tile, sums, place);
  }
}

template <class Acc, Lanes kKind, int kRows, int kVectors, int kSteps>
JAXCONV_INLINE void multiply_tiles(const Tile<Acc>& tile) {
  static_assert(kRows <= max_rows(JAXCONV_REGISTERS, kVectors));
  Prefetches ahead = tile.ahead;
  for (int64_t row = 0; row < tile.tiles * kRows; row += kRows) {
    for (int64_t panel = 0; panel < (broadcasts(kKind) ? tile.panels : 1); ++panel)
      multiply_tile<Acc, kKind, kRows, kVectors, kSteps>(tile, {row, panel}, ahead);
  }
}

template <class Acc, Lanes kKind, int kRows, int kVectors>
[[gnu::flatten]] void multiply(const Tile<Acc>& tile) {
  multiply_tiles<Acc, kKind, kRows, kVectors, 1>(tile);
}

template <class Acc, Lanes kKind, int kRows, int kHalves>
[[gnu::flatten]] void multiply_halved(const Tile<Acc>& tile) {
  multiply_tiles<Acc, kKind, kRows, kHalves, 2>(tile);
}

template <class Acc>
void add(const Acc* terms, Acc* sums, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<Acc>)
    store(sums + i, load(sums + i) + load(terms + i));
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
