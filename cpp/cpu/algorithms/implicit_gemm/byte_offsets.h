// On x86, the packed int8 terms of a tile count 128 too many.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/algorithms/implicit_gemm/shared_tiling.h"

namespace jaxconv::cpu {

// That adds what a window of zeros gives, so each band gets a bias of its own, with that taken off.
// `biases` holds them from round to round.
inline void cancel_offsets(const SharedTiling<int32_t>& shared, List<Band<int32_t>>& bands,
                           List<int32_t>& biases) {
  static constexpr int64_t kNowhere[kMaxSerialTerms] = {};
  static constexpr int32_t kZeros[2] = {};
  const auto alpha = static_cast<int32_t>(shared.call.epilogue.alpha);
  biases.resize(bands.size() * shared.tiling.panel_columns());
  int32_t* bias = biases.data();
  for (Band<int32_t>& band : bands) {
    int32_t excess[kMaxVectors * (kMaxVectorBytes / sizeof(int32_t))] = {};
    Tile<int32_t> zeros = band.tile;
    zeros.a = kZeros;
    zeros.rows = zeros.steps = kNowhere;
    zeros.sums = excess;
    zeros.resume = true;
    for (int64_t step = 0; step < band.tile.depth; step += kMaxSerialTerms) {
      zeros.depth = std::min(kMaxSerialTerms, band.tile.depth - step);
      zeros.b = band.tile.b + step * band.tile.b_pitch;
      shared.multiply(zeros, band.panel, 1);
    }
    if (!band.tile.resume) {
      std::fill_n(bias, band.panel.columns, 0);
      if (const int32_t* given = band.tile.per_channel.bias)
        std::copy_n(given, band.panel.columns, bias);
    }
    for (int64_t i = 0; i < band.panel.columns; ++i) bias[i] -= alpha * excess[i];
    band.tile.per_channel.bias = std::exchange(bias, bias + shared.tiling.panel_columns());
  }
}

}  // namespace jaxconv::cpu
