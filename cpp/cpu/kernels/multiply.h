// The register tile of the implicit algorithms, which finds its operands through tables. See Tile.
#pragma once

#include "cpu/kernels/dot_products.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

template <Lanes kKind, class Acc>
JAXCONV_INLINE Vector<Acc> operand(const Acc* at, int n) {
  if constexpr (kKind == Lanes::kOutputs) return broadcast(*at);
  return load(kKind == Lanes::kGroups ? at + n * kLanes<Acc> : at);
}

// `Sum` is a vector or a scalar. The panel starts at that `column` of the tile's first.
template <Lanes kKind, class Acc, class Sum, int kRows, int kVectors>
JAXCONV_INLINE void store_tile(const Tile<Acc>& tile, Sum (&sums)[kRows][kVectors],
                               int64_t column) {
  constexpr int kWidth = std::is_same_v<Sum, Acc> ? 1 : kLanes<Acc>;
  const auto each = [&](const auto& visit) __attribute__((always_inline)) {
    JAXCONV_UNROLL
    for (int m = 0; m < kRows; ++m) {
      JAXCONV_UNROLL
      for (int n = 0; n < kVectors; ++n) visit(sums[m][n], m, n * kWidth);
    }
  };
  Acc* const kept = tile.sums;
  if (tile.resume) {
    each([&](Sum& sum, int m, int at) { sum += read<Sum>(kept + m * kVectors * kWidth + at); });
  }
  if (!tile.result) {
    each([&](Sum& sum, int m, int at) { write(kept + m * kVectors * kWidth + at, sum); });
    return;
  }
  const auto at_column = [&](const Acc* row, int at) { return read<Sum>(row + column + at); };
  if (const Acc* centre = tile.per_channel.centre)
    each([&](Sum& sum, int, int at) { sum -= at_column(centre, at); });
  const Acc* const scale = tile.per_channel.scale;
  const Acc* const bias = tile.per_channel.bias;
  if (scale && bias) {
    each([&](Sum& sum, int, int at) { sum = sum * at_column(scale, at) + at_column(bias, at); });
  } else if (scale) {
    each([&](Sum& sum, int, int at) { sum *= at_column(scale, at); });
  } else if (bias) {
    each([&](Sum& sum, int, int at) { sum += at_column(bias, at); });
  }
  if constexpr (kKind == Lanes::kOutputs) {
    if (const Acc* residual = tile.residual)
      each([&](Sum& sum, int m, int at) { sum += at_column(residual + tile.result_rows[m], at); });
  }
  if (tile.activation != Activation::kNone) each([](Sum& sum, int, int) { sum = relu(sum); });
  if (tile.activation == Activation::kRelu6) each([](Sum& sum, int, int) { sum = capped(sum); });
  if constexpr (kKind == Lanes::kPacked) {
    using Other = std::conditional_t<std::is_integral_v<Acc>, float, BFloat16>;
    auto* const result = static_cast<Other*>(tile.result);
    const int64_t* const offsets = tile.result_rows;
    if (tile.converts)
      return each(
          [&](Sum& sum, int m, int at) { store_as_with_pairs(result + offsets[m] + at, sum); });
  }
  Acc* rows[kRows];
  JAXCONV_UNROLL
  for (int m = 0; m < kRows; ++m)
    rows[m] = static_cast<Acc*>(tile.result) + column + tile.result_rows[m];
  const int64_t pitch = kKind == Lanes::kPositions ? tile.plane_pitch : kWidth;
  each([&](Sum& sum, int m, int at) { write(rows[m] + at / kWidth * pitch, sum); });
}

template <class Acc, Lanes kKind, int kRows, int kVectors>
JAXCONV_INLINE void multiply_panel(const Tile<Acc>& tile, const Acc* (&rows)[kRows],
                                   int64_t panel) {
  Vector<Acc> sums[kRows][kVectors];
  JAXCONV_UNROLL
  for (int m = 0; m < kRows; ++m) {
    JAXCONV_UNROLL
    for (int n = 0; n < kVectors; ++n) sums[m][n] = Vector<Acc>{};
  }

  const Acc* b = tile.b + panel * tile.panel_pitch;
  const int64_t* const end = tile.steps + tile.depth;
  const int64_t* step = tile.steps;
  for (int64_t line = 0; step != end; ++line) {
    const int64_t* pause = end;
    if (line < tile.ahead.count) {
      __builtin_prefetch(tile.ahead.lines[line], 0, 2);
      if (end - step > tile.ahead.period) pause = step + tile.ahead.period;
    }
    for (; step != pause; ++step, b += tile.b_pitch) {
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
            sums[m][n] = add_dot_products(sums[m][n], packed_word(rows[m] + *step), weights[n]);
          } else {
            sums[m][n] += operand<kKind>(rows[m] + *step, n) * weights[n];
          }
        }
      }
    }
  }

  if constexpr (kKind == Lanes::kReduction) {
    Acc totals[kRows][kVectors];
    JAXCONV_UNROLL
    for (int m = 0; m < kRows; ++m) {
      JAXCONV_UNROLL
      for (int n = 0; n < kVectors; ++n) totals[m][n] = sum_of_lanes<Acc>(sums[m][n]);
    }
    store_tile<kKind>(tile, totals, 0);
  } else {
    store_tile<kKind>(tile, sums, panel * kVectors * kLanes<Acc>);
  }
}

template <class Acc, Lanes kKind, int kRows, int kVectors>
[[gnu::flatten]] void multiply(const Tile<Acc>& tile) {
  static_assert(kRows <= max_rows(JAXCONV_REGISTERS, kVectors));
  const Acc* rows[kRows];
  JAXCONV_UNROLL
  for (int m = 0; m < kRows; ++m) rows[m] = opaque(tile.a + tile.rows[m]);
  const int64_t panels = kKind == Lanes::kOutputs ? tile.panels : 1;
  for (int64_t panel = 0; panel < panels; ++panel)
    multiply_panel<Acc, kKind, kRows, kVectors>(tile, rows, panel);
}

template <class Acc>
void add(const Acc* terms, Acc* sums, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<Acc>)
    store(sums + i, load(sums + i) + load(terms + i));
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
