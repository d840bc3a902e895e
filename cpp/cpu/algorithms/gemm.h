// Plain matrix products, cut into register tiles.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/support/costs.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

// Memory for a product to fetch while it runs.
struct Ahead {
  const char* start = nullptr;
  int64_t bytes = 0;
};

// Columns go in panels of `vectors` vectors, and the last panel may have fewer.
struct GemmTile {
  int64_t lanes = 1;
  int64_t vectors = 1;
  int registers = 1;

  // The widest of the cheapest.
  static GemmTile for_columns(int64_t columns, DType type, const Hardware& hardware) {
    GemmTile best{hardware.lanes(type), 1, hardware.registers};
    for (GemmTile tile = best; tile.vectors <= kMaxVectors; ++tile.vectors) {
      if (tile.row_cycles(columns, 64) < best.row_cycles(columns, 64)) best = tile;
    }
    return best;
  }

  int64_t panel() const { return vectors * lanes; }
  int64_t rows() const { return max_rows(registers, static_cast<int>(vectors)); }

  double row_cycles(int64_t columns, double depth) const {
    const auto panel_cycles = [&](int64_t width) {
      const double height = max_rows(registers, static_cast<int>(width));
      const double ends = kTileCallCycles / 2 + height * real(width);
      return (depth * step_cycles(Lanes::kOutputs, height, real(width)) + ends) / height;
    };
    const int64_t total = ceil_div(columns, lanes);
    return real(total / vectors) * panel_cycles(vectors) +
           (total % vectors > 0 ? panel_cycles(total % vectors) : 0);
  }

  // The rows of one panel, shared evenly among the fewest tiles, since a low tile cannot hide the
  // latency of its sums.
  struct Cut {
    int width;
    int64_t height;
    int64_t taller;  // the tiles that have one row more
    int64_t others;

    template <class Acc>
    void multiply(const Kernels<Acc>& kernels, Product<Acc> job, Ahead ahead = {}) const {
      job.ahead = ahead.start;
      if (job.ahead) job.ahead_step = ceil_div(ahead.bytes, job.depth * (taller + others));
      if (job.tiles = taller; taller > 0) {
        kernels.product[width][height + 1](job);
        job.a += taller * (height + 1) * job.a_pitch;
        job.c += taller * (height + 1) * job.c_pitch;
        if (job.ahead) job.ahead += taller * job.depth * job.ahead_step;
      }
      job.tiles = others;
      kernels.product[width][height](job);
    }
  };

  Cut cut(int64_t rows, int64_t columns) const {
    const int width = static_cast<int>(ceil_div(columns, lanes));
    const int64_t tiles = ceil_div(rows, max_rows(registers, width));
    return {width, rows / tiles, rows % tiles, tiles - rows % tiles};
  }

  template <class Acc>
  void multiply(const Kernels<Acc>& kernels, Product<Acc> job, int64_t rows,
                int64_t columns) const {
    cut(rows, columns).multiply(kernels, job);
  }
};

}  // namespace jaxconv::cpu
