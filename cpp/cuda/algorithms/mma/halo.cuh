// fprop and dgrad of thin layers on tensor cores. A first kernel packs the filter. In the second, a
// block keeps its part of that in shared memory, and goes through tiles of the source.
#pragma once

#include <ptx.cuh>

#include "cuda/algorithms/mma/bundles.cuh"
#include "cuda/kernels/tail.cuh"

namespace jaxconv::cuda {

// The columns are packed in an order that gives each lane runs of `pack` neighbouring ones, so
// results go straight from the fragments to memory. This is number `own` of a quad's lane.
JAXCONV_DEVICE int column_of(int pack, int lane, int own) {
  return (own / pack * 4 + lane) * pack + own % pack;
}

// A warp's product of kWarpPositions positions and one bundle's tile of columns.
template <class T, int kFragments, class Tail>
class Product {
 public:
  JAXCONV_DEVICE Product(const BundleParams& params, int64_t replica, int bundle, int column,
                         int position, const T* source)
      : params_(params),
        bundles_(params.bundles),
        replica_(replica),
        bundle_(bundle),
        column_(column),
        position_(position),
        source_(source) {}

  JAXCONV_DEVICE void multiply(const uint32_t* filter, const int* offsets) {
    const T* rows[kHalves];
    JAXCONV_UNROLL
    for (int m = 0; m < kHalves; ++m) rows[m] = window(16 * m + lane() % 16);
    filter += 4 * lane();
    offsets += lane() / 16;
    JAXCONV_UNROLL_TWICE
    for (int step = 0; step < bundles_.steps.value; ++step, filter += 64 * kFragments) {
      const int offset = load_shared<int>(offsets + 2 * step);
      uint32_t a[kHalves][4];
      JAXCONV_UNROLL
      for (int m = 0; m < kHalves; ++m) {
        load_matrices<false>(a[m], rows[m] + offset);
        round_if_tf32<T>(a[m]);
      }
      JAXCONV_UNROLL
      for (int n = 0; n < kFragments; n += 2) {
        const auto b = load_shared<Pack<uint32_t, 4>>(filter + 64 * n);
        JAXCONV_UNROLL
        for (int m = 0; m < kHalves; ++m) {
          mma_16x8<T>(sums_[m][n], a[m], b.at[0], b.at[1]);
          mma_16x8<T>(sums_[m][n + 1], a[m], b.at[2], b.at[3]);
        }
      }
    }
  }

  // The zeros that were put into the filter turn a neighbour's NaN or infinity into a NaN. So any
  // sum that is NaN is summed again without them.
  JAXCONV_DEVICE void mend(const int* offsets) {
    float total = 0;
    for_each_sum([&](int, float sum) { total += sum; });
    if (total == total) return;
    JAXCONV_NO_UNROLL
    for (int index = 0; index < kOwnRows * kOwnColumns; ++index) {
      float value = 0;
      for_each_sum([&](int i, float sum) { value = i == index ? sum : value; });
      if (value == value) continue;
      value =
          plain_sum(window(own_row(index / kOwnColumns)), offsets, own_column(index % kOwnColumns));
      for_each_sum([&](int i, float& sum) { sum = i == index ? value : sum; });
    }
  }

  JAXCONV_DEVICE void finish(const Tile& tile) {
    if constexpr (kFragments == 2) {
      if (!bundles_.has_packs) return finish_packs<1>(tile);
    }
    finish_packs<kLanePack>(tile);
  }

  // The warp's totals are in shared memory, by their quad of the tile's columns.
  JAXCONV_DEVICE void finish_with_tail(const TailParams& arrays, const Tile& tile, Quad* totals,
                                       int totals_pitch) {
    JAXCONV_UNROLL
    for (int quad = 0; quad < kOwnColumns / kQuad; ++quad) {
      int column = own_column(quad * kQuad);
      const bool exists = column < bundles_.columns;
      const int channel = bundle_ * bundles_.targets.value + bundles_.targets.pop(column);
      const Phase phase(bundles_.geometry, column);
      TailRunner<Tail, kQuad, kOwnRows> runner(arrays, replica_, exists ? channel : -1);
      runner.fetch([&](int m) { return exists ? phase.target_pixel(position_of(tile, m)) : -1; });
      runner.finish([&](int m) {
        Quad sums;
        JAXCONV_UNROLL
        for (int i = 0; i < kQuad; ++i) sums.at[i] = sum_at(m, quad * kQuad + i);
        return sums;
      });

      JAXCONV_UNROLL
      for (int s = 0; s < Tail::kSums; ++s) {
        Quad total = runner.total(s);
        JAXCONV_UNROLL
        for (float& each : total.at) {
          JAXCONV_UNROLL
          for (int mask = 4; mask < kWarpSize; mask *= 2) each += shuffle_xor(each, mask);
        }
        Quad* const own = totals + s * totals_pitch + 4 * quad + lane();
        if (lane() >= 4) continue;
        JAXCONV_UNROLL
        for (int i = 0; i < kQuad; ++i) total.at[i] += own->at[i];
        store(own, total);
      }
    }
  }

 private:
  static constexpr int kHalves = kWarpPositions / 16;
  static constexpr int kOwnRows = 2 * kHalves;
  static constexpr int kOwnColumns = 2 * kFragments;
  static constexpr int kLanePack =
      kHasTail<Tail> ? kQuad : lesser(kOwnColumns, kChunk<T>);  // as in Bundles

  JAXCONV_DEVICE static int lane() { return thread_index() % kWarpSize; }
  JAXCONV_DEVICE static int own_row(int m) { return 8 * m + lane() / 4; }
  JAXCONV_DEVICE int own_column(int n) const {
    return column_ + column_of(kLanePack, lane() % 4, n);
  }
  JAXCONV_DEVICE float& sum_at(int m, int n) { return sums_[m / 2][n / 2][m % 2 * 2 + n % 2]; }

  JAXCONV_DEVICE const T* window(int row) const {
    return source_ +
           position_offset(params_.layout, lesser(position_ + row, params_.layout.halo.size - 1));
  }

  JAXCONV_DEVICE Position position_of(const Tile& tile, int m) const {
    const int local = position_ + own_row(m);
    Position position = tile.position(Tile::nth_local(params_.layout.halo, local));
    if (local >= params_.layout.halo.size) position.sample = bundles_.geometry.batch;
    return position;
  }

  template <class Visit>
  JAXCONV_DEVICE void for_each_sum(const Visit& visit) {
    JAXCONV_UNROLL
    for (int i = 0; i < kOwnRows * kOwnColumns; ++i)
      visit(i, sum_at(i / kOwnColumns, i % kOwnColumns));
  }

  JAXCONV_DEVICE float plain_sum(const T* window, const int* offsets, int column) const {
    const T* w = static_cast<const T*>(params_.other) + replica_ * bundles_.geometry.filter_size;
    float sum = 0;
    JAXCONV_NO_UNROLL
    for (int i = 0; i < bundles_.depth_chunks * kChunk<T> && sum == sum; ++i) {
      const int index = weight_index(bundles_, bundle_, nth_term<T>(bundles_, i), column);
      if (index < 0) continue;
      sum +=
          to_accumulator(window[offsets[i / kChunk<T>] + i % kChunk<T>]) * to_accumulator(w[index]);
    }
    return sum;
  }

  template <int kPack>
  JAXCONV_DEVICE void finish_packs(const Tile& tile) {
    const Geometry& geometry = bundles_.geometry;
    Position positions[kOwnRows];
    JAXCONV_UNROLL
    for (int m = 0; m < kOwnRows; ++m) positions[m] = position_of(tile, m);
    JAXCONV_UNROLL
    for (int n = 0; n < kOwnColumns; n += kPack) {
      int column = own_column(n);
      if (column >= bundles_.columns) return;
      const int channel = bundle_ * bundles_.targets.value + bundles_.targets.pop(column);
      const Phase phase(geometry, column);
      int64_t indices[kOwnRows];
      Pack<float, kPack> packs[kOwnRows];
      JAXCONV_UNROLL
      for (int m = 0; m < kOwnRows; ++m) {
        const int64_t pixel = phase.target_pixel(positions[m]);
        indices[m] = pixel < 0 ? -1
                               : replica_ * geometry.target_size +
                                     pixel * geometry.target_channels + channel;
        JAXCONV_UNROLL
        for (int i = 0; i < kPack; ++i) packs[m].at[i] = sum_at(m, n + i);
      }
      Finisher<T, kPack>(params_.results, replica_, channel)(indices, packs);
    }
  }

  const BundleParams& params_;
  const Bundles& bundles_;
  int64_t replica_;
  int bundle_;
  int column_;
  int position_;
  const T* source_;
  float sums_[kHalves][kFragments][4] = {};
};

template <class T, int kFragments, class Tail>
JAXCONV_DEVICE void multiply_tiles(const BundleParams& params, const TailParams* arrays) {
  if constexpr (kHasAmpereInstructions) {
    const Bundles& bundles = params.bundles;
    const BundleLayout& layout = params.layout;
    const int threads = layout.source.threads;
    int split = block_index();
    const int column_tile = bundles.column_tiles.pop(split);
    const int first_bundle = layout.slabs.pop(split) * layout.units.value;
    const int64_t replica = params.replicas.pop(split);
    const int units = lesser(layout.units.value, bundles.count.value - first_bundle);

    auto* const filter = reinterpret_cast<uint32_t*>(shared_memory<uint8_t>() + layout.other_start);
    auto* const offsets = reinterpret_cast<int*>(shared_memory<uint8_t>() + layout.table_start);
    const int words = bundles.tile_words();
    for (int unit = 0; unit < units; ++unit) {
      const int64_t bundle =
          (params.filters > 1 ? replica : 0) * bundles.count.value + first_bundle + unit;
      const uint32_t* packed =
          params.packed + (bundle * bundles.column_tiles.value + column_tile) * words;
      for (int i = 4 * thread_index(); i < words; i += 4 * threads)
        copy_async<kAccessBytes>(filter + unit * words + i, packed + i, true);
    }
    for (int i = thread_index(); i < 2 * bundles.steps.value; i += threads)
      offsets[i] = chunk_offset<T>(params, i);

    // For a tail's sums, each warp keeps to one bundle.
    constexpr int kTileQuads = 2 * kFragments;
    auto* const totals = reinterpret_cast<Quad*>(shared_memory<uint8_t>() + layout.totals_start);
    const int totals_pitch = threads / kWarpSize * kTileQuads;
    if constexpr (kHasTail<Tail>) {
      for (int i = thread_index(); i < Tail::kSums * totals_pitch; i += threads)
        store(totals + i, Quad{});
    }

    const int items =
        layout.units.value * static_cast<int>(ceil_div(layout.halo.size, kWarpPositions));
    JAXCONV_NO_UNROLL
    for (int64_t index = split; index < layout.halo.tiles; index += params.all_splits) {
      const Tile tile(bundles.geometry, layout.halo, static_cast<int>(index));
      stage_source<T>(params, tile, replica, first_bundle);
      wait_until_staged();
      JAXCONV_NO_UNROLL
      for (int item = thread_index() / kWarpSize; item < items; item += threads / kWarpSize) {
        int part = item;
        const int unit = layout.units.pop(part);
        if (unit >= units) continue;
        Product<T, kFragments, Tail> product(params, replica, first_bundle + unit,
                                             column_tile * 8 * kFragments, part * kWarpPositions,
                                             shared_memory<T>() + unit * bundles.sources.value);
        product.multiply(filter + unit * words, offsets);
        product.mend(offsets);
        if constexpr (kHasTail<Tail>) {
          product.finish_with_tail(*arrays, tile, totals + thread_index() / kWarpSize * kTileQuads,
                                   totals_pitch);
        } else {
          product.finish(tile);
        }
      }
      block_barrier();  // no warp still reads this tile
    }
    if constexpr (kHasTail<Tail>) {
      constexpr int kTileColumns = kTileQuads * kQuad;
      fill_slots<Tail>(
          *arrays, replica, totals->at, layout.units.value * kTileColumns,
          layout.units.quotient(threads / kWarpSize), threads, [&](int place) {
            const int unit = place / kTileColumns;
            int column = column_tile * kTileColumns + place % kTileColumns;
            const bool exists = unit < units && column < bundles.columns;
            const int channel =
                (first_bundle + unit) * bundles.targets.value + bundles.targets.pop(column);
            return Slot{split * bundles.geometry.phases + column, exists ? channel : -1};
          });
    }
  }
}

template <class T, int kFragments>
struct MmaHalo {
  using Params = BundleParams;
  static constexpr int kBlockThreads = kThreads;
  static constexpr int kResidentBlocks = 2;

  template <class Tail>
  JAXCONV_DEVICE static void run(const Params& params, const TailParams& arrays) {
    multiply_tiles<T, kFragments, Tail>(params, &arrays);
  }
};

}  // namespace jaxconv::cuda
