// The three ways out of wgmma's registers. A warp holds 16 rows of each band of 64. They pass
// through its own slab of shared memory, 64 columns at a time, so that whole lines of the cache are
// stored.
#pragma once

#include <hopper.cuh>

#include "cuda/kernels/gemm_tail.cuh"

namespace jaxconv::cuda {

// A slab row's runs of 4 sums: the even ones, and then the odd ones. They are permuted further, so
// that neither the fragments that go in nor the packs that come out meet in a bank.
JAXCONV_DEVICE unsigned slab_index(unsigned row, unsigned column) {
  const unsigned odd = column / 4 % 2;
  return row * kSlabColumns + odd * 32 + (column / 8 ^ row % 4 ^ odd * 4) * 4 + column % 4;
}

// The same for 16-bit values, whose rows are in runs of 8. It is the copy engine's swizzle.
JAXCONV_DEVICE unsigned narrow_slab_index(unsigned row, unsigned column) {
  return row * kSlabColumns + (column ^ row % 8 * 8);
}

template <class T, Pass kPass, int kBands, int kColumns>
class WarpSlabs {
  static constexpr int kSums = kBands * kColumns / 2;
  static constexpr int kBandSlabs = kColumns / kSlabColumns;
  static constexpr int kSlabSize = kSlabRows * kSlabColumns;
  static constexpr int kSlabSums = kSlabSize / kWarpSize;

 public:
  // It is given the first slab of its warpgroup. Below, `row` is the first of the warpgroup's
  // bands.
  JAXCONV_DEVICE explicit WarpSlabs(float* slabs) : slabs_(slabs) {}

  // With any epilogue.
  template <class Work>
  JAXCONV_DEVICE void finish(const Work& work, int row, const float (&sums)[kSums]) const {
    JAXCONV_NO_UNROLL
    for (int index = 0; index < kBands * kBandSlabs; ++index) {
      const int column = index % kBandSlabs * kSlabColumns;
      if (!work.has_column(column)) continue;
      fill(own<float>(), index, sums);
      finish_slab(work, own<float>(), own_row(row, index / kBandSlabs), column);
      warp_barrier();
    }
  }

  // With none. A slab has room for two boxes of 16-bit values, so one is filled while the copy
  // engine stores the other.
  template <class Work>
  JAXCONV_DEVICE void store_boxes(const CUtensorMap& map, const Work& work, int row,
                                  const float (&sums)[kSums]) {
    uint32_t pairs[kSums / 2];
    narrow_all<T>(sums, pairs);
    JAXCONV_UNROLL
    for (int index = 0; index < kBands * kBandSlabs; ++index) {
      const int column = index % kBandSlabs * kSlabColumns;
      if (!work.has_column(column)) continue;
      T* const box = own<T>() + boxes_++ % 2 * kSlabSize;
      wait_for_stores<1>();
      warp_barrier();
      fill(box, index, pairs);
      publish_writes();
      warp_barrier();
      if (lane() == 0) {
        store_box(map, box, work.channel(column), work.row() + own_row(row, index / kBandSlabs),
                  work.replica());
      }
    }
  }

  // All bands of the same columns come together, so that they share their totals.
  template <class Tail, class Work>
  JAXCONV_DEVICE void run_tail(const TailParams& arrays, const Work& work, int row, int slot,
                               const float (&sums)[kSums]) const {
    using Head = typename Tail::Head;
    if constexpr (sizeof(Head) == 2) {
      uint32_t pairs[kSums / 2];  // which leave the tail half of the sums' registers
      narrow_all<Head>(sums, pairs);
      run_tail_on<Tail>(arrays, work, row, slot, pairs);
    } else {
      run_tail_on<Tail>(arrays, work, row, slot, sums);
    }
  }

 private:
  JAXCONV_DEVICE static int lane() { return thread_index() % kWarpSize; }
  JAXCONV_DEVICE static int warp() { return thread_index() / kWarpSize % 4; }
  JAXCONV_DEVICE static int own_row(int row, int band) {
    return row + band * kPanel + warp() * kSlabRows;
  }

  template <class Element>
  JAXCONV_DEVICE Element* own() const {
    return reinterpret_cast<Element*>(slabs_ + warp() * kSlabSize);
  }

  template <class Element>
  JAXCONV_DEVICE static void narrow_all(const float (&sums)[kSums], uint32_t (&pairs)[kSums / 2]) {
    JAXCONV_UNROLL
    for (int i = 0; i < kSums; i += 2) pairs[i / 2] = narrow_pair<Element>(sums[i], sums[i + 1]);
  }

  // Registers need constant indices, so these two look at every slab to find the one that is meant.
  JAXCONV_DEVICE static void fill(float* slab, int index, const float (&sums)[kSums]) {
    JAXCONV_UNROLL
    for (int i = 0; i < kSums; i += 2) {
      if (i / kSlabSums != index) continue;
      store(slab + slab_index(lane() / 4 + i / 2 % 2 * 8, i % kSlabSums / 4 * 8 + lane() % 4 * 2),
            Pack<float, 2>{sums[i], sums[i + 1]});
    }
    warp_barrier();
  }

  template <class Element>
  JAXCONV_DEVICE static void fill(Element* slab, int index, const uint32_t (&pairs)[kSums / 2]) {
    const unsigned first = narrow_slab_index(lane() % kSlabRows, lane() / kSlabRows * 8);
    JAXCONV_UNROLL
    for (int i = 0; i < kSums / 2; i += 4) {
      if (2 * i / kSlabSums != index) continue;
      store_matrices(slab + (first ^ 2 * i % kSlabSums * 2),
                     {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]});
    }
  }

  template <class Tail, class Work, class Registers>
  JAXCONV_DEVICE void run_tail_on(const TailParams& arrays, const Work& work, int row, int slot,
                                  const Registers& registers) const {
    using Head = typename Tail::Head;
    constexpr int kChannels = kAccessBytes / sizeof(Head);
    // A slab has room for twice the columns in 16 bits, so that longer rows can be summed.
    constexpr int kBoxes = Tail::kRowSums > 0 && sizeof(Head) == 2 ? lesser(kBandSlabs, 2) : 1;
    using Band = BandTail<Tail, kChannels, kBoxes * kSlabColumns, Work>;
    const auto sums_at = [&](int m, int n) {
      const int index = sizeof(Head) == 4
                            ? slab_index(m, n)
                            : n / kSlabColumns * kSlabSize + narrow_slab_index(m, n % kSlabColumns);
      return load_shared<Stored<Head, kChannels>>(own<Head>() + index);
    };
    JAXCONV_NO_UNROLL
    for (int part = 0; part < kBandSlabs && work.has_column(part * kSlabColumns); part += kBoxes) {
      Band tail(arrays, work, part * kSlabColumns);
      JAXCONV_NO_UNROLL
      for (int band = 0; band < kBands; ++band) {
        tail.start_band(own_row(row, band), kSlabRows);
        tail.fetch(0);
        JAXCONV_UNROLL
        for (int box = 0; box < kBoxes; ++box)
          fill(own<Head>() + box * kSlabSize, band * kBandSlabs + part + box, registers);
        warp_barrier();
        JAXCONV_UNROLL
        for (int first = 0; first < kSlabRows; first += Band::kRowsAtOnce) {
          if (first > 0) tail.fetch(first);
          tail.finish(first, sums_at);
        }
        warp_barrier();
      }
      if constexpr (Tail::kSums > 0) {
        tail.template fill_slot<kWarpgroupSize>(slot, slabs_, [] { warpgroup_barrier(); });
        warpgroup_barrier();  // The totals lie in the slabs.
      }
    }
  }

  template <class Work>
  JAXCONV_DEVICE static void finish_slab(const Work& work, const float* slab, int row, int column) {
    constexpr int kPack = kResultPack<T, kPass>;
    constexpr int kRowLanes = kSlabColumns / kPack;
    constexpr int kPacks = kSlabRows * kRowLanes / kWarpSize;
    const int n = lane() % kRowLanes * kPack;
    const int own_line = work.result_line(row + lane() % kSlabRows);

    int64_t indices[kPacks];
    Pack<float, kPack> packs[kPacks];
    JAXCONV_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const int m = i * (kWarpSize / kRowLanes) + lane() / kRowLanes;
      indices[i] = work.result_index(shuffle_xor(own_line, lane() ^ m), column + n);
      JAXCONV_UNROLL
      for (int run = 0; run < kPack; run += 4) {
        const auto four = load_shared<Pack<float, 4>>(slab + slab_index(m, n + run));
        JAXCONV_UNROLL
        for (int k = 0; k < 4; ++k) packs[i].at[run + k] = four.at[k];
      }
    }
    if (work.has_column(column + n)) work.template finisher<kPack>(column + n)(indices, packs);
  }

  float* slabs_;
  unsigned boxes_ = 0;  // that it has stored
};

}  // namespace jaxconv::cuda
