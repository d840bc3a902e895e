// The implicit GEMM on Hopper. One thread has the copy engine gather the windows into a ring of
// stages, and two warpgroups multiply them straight from there.
//
// Blocks are persistent: each takes every block_count()-th tile, and the copies run on into the
// next tile while the last one's sums are stored.
#include <hopper.cuh>

#include "cuda/algorithms/wgmma/hopper_tile.cuh"
#include "cuda/algorithms/wgmma/producer.cuh"
#include "cuda/algorithms/wgmma/transpose.cuh"
#include "cuda/kernels/gemm_tail.cuh"

namespace jaxconv::cuda {
namespace {

constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

// A slab row's runs of 4 sums: the even ones, and then the odd ones. They are permuted further, so
// that neither the fragments that go in nor the packs that come out meet in a bank.
JAXCONV_DEVICE unsigned slab_index(unsigned row, unsigned column) {
  const unsigned odd = column / 4 % 2;
  return row * kSlabColumns + odd * 32 + (column / 8 ^ row % 4 ^ odd * 4) * 4 + column % 4;
}

// The same for 16-bit values, whose rows are in runs of 8.
JAXCONV_DEVICE unsigned narrow_slab_index(unsigned row, unsigned column) {
  return row * kSlabColumns + (column ^ row % 8 * 8);
}

template <class Element>
JAXCONV_DEVICE Element* in_slab(Element* slab, unsigned row, unsigned column) {
  return slab + (sizeof(Element) == 2 ? narrow_slab_index(row, column) : slab_index(row, column));
}

template <class T, int kTile, Pass kPass>
class Consumer {
 public:
  using Work = GemmWork<T, kTile, kPass>;

  JAXCONV_DEVICE Consumer(const Ring<kTile>& ring, int index) : ring_(ring), index_(index) {}

  // `ordinal` counts the block's tiles.
  JAXCONV_DEVICE void take_tile(const Work& work, unsigned ordinal) {
    const unsigned first = step_;
    step_ += (work.depth() + kDepth - 1) / kDepth;
    if (kTakesTurns && static_cast<int>(ordinal % 2) != index_) return;

    if constexpr (kRunsTails<T, kTile, kPass>)
      prefetch_tail<T, kColumns>(work, first_row(0), kBands * kPanel, kWarpgroupSize);
    float sums[kBands * kBandSums] = {};
    ring_.wait_for_turn(ordinal);
    JAXCONV_NO_UNROLL
    for (unsigned step = first; step != step_; ++step) {
      ring_.wait_until_filled(step);
      multiply(sums, shared_address(ring_.stage(step)));
      warpgroup_wait<1>(sums);
      if (step != first) ring_.release(step - 1);
    }
    ring_.end_turn(ordinal);
    warpgroup_wait<0>(sums);
    if (step_ != first) ring_.release(step_ - 1);
    if constexpr (kRunsTails<T, kTile, kPass>) {
      if (work.tail().exists) return finish_with_tail(work, sums);
    }
    finish(work, sums);
  }

 private:
  static constexpr bool kTakesTurns = Ring<kTile>::kTakesTurns;
  static constexpr int kRows = kGemmTiles[kTile].rows;
  static constexpr int kColumns = kGemmTiles[kTile].columns;
  static constexpr int kDepth = kDepthBytes / sizeof(T);
  static constexpr int kBands = kRows / kPanel / (kTakesTurns ? 1 : 2);  // of 64 rows
  static constexpr int kBandSums = kColumns / 2;
  static constexpr int kBandSlabs = kColumns / kSlabColumns;
  using A = HopperTile<kRows, kPass != Pass::kWgrad>;
  using B = HopperTile<kColumns, kRowsOfBAlongDepth<T, kPass>>;
  using Sums = float[kBands * kBandSums];

  JAXCONV_DEVICE int first_row(int band) const {
    return ((kTakesTurns ? 0 : index_ * kBands) + band) * kPanel;
  }

  JAXCONV_DEVICE void multiply(Sums& sums, uint32_t stage) const {
    warpgroup_fence(sums);
    JAXCONV_UNROLL
    for (int depth = 0; depth < A::kDepth; depth += 16) {
      JAXCONV_UNROLL
      for (int band = 0; band < kBands; ++band) {
        warpgroup_multiply<T, kColumns, !A::kRowsAlongDepth, !B::kRowsAlongDepth>(
            sums + band * kBandSums,
            A::descriptor(stage + first_row(0) * kDepthBytes, band * kPanel, depth),
            B::descriptor(stage + kRows * kDepthBytes, 0, depth));
      }
    }
    warpgroup_commit();
  }

  JAXCONV_DEVICE static int warp() { return thread_index() / kWarpSize % 4; }

  // A warp holds 16 rows of each band. They pass through its own slab of shared memory, so that it
  // stores whole lines of the cache. Registers need constant indices, but what follows is too long
  // to repeat for each slab.
  template <class Element, class Pairs>
  JAXCONV_DEVICE const Element* fill_slab(int index, const Pairs& pair_at) const {
    constexpr int kSlabSums = kSlabRows * kSlabColumns / kWarpSize;
    const int lane = thread_index() % kWarpSize;
    auto* const slab = reinterpret_cast<Element*>(ring_.slab(4 * index_ + warp()));
    JAXCONV_UNROLL
    for (int i = 0; i < kBands * kBandSums; i += 2) {
      if (i / kSlabSums != index) continue;
      store(in_slab(slab, lane / 4 + i / 2 % 2 * 8, i % kSlabSums / 4 * 8 + lane % 4 * 2),
            pair_at(i));
    }
    warp_barrier();
    return slab;
  }

  JAXCONV_DEVICE void finish(const Work& work, const Sums& sums) const {
    JAXCONV_NO_UNROLL
    for (int index = 0; index < kBands * kBandSlabs; ++index) {
      const int column = index % kBandSlabs * kSlabColumns;
      if (!work.has_column(column)) continue;
      const float* const slab =
          fill_slab<float>(index, [&](int i) { return Pack<float, 2>{sums[i], sums[i + 1]}; });
      finish_slab(work, slab, first_row(index / kBandSlabs) + warp() * kSlabRows, column);
      warp_barrier();
    }
  }

  // All bands of the same columns come together, so that they share their totals.
  JAXCONV_DEVICE void finish_with_tail(const Work& work, const Sums& sums) const {
    Stored<T, 2> pairs[kBands * kBandSums / 2];  // in 16 bits, that frees registers for the tail
    JAXCONV_UNROLL
    for (int i = 0; i < kBands * kBandSums; i += 2)
      pairs[i / 2] = narrowed<T>(Pack<float, 2>{sums[i], sums[i + 1]});

    JAXCONV_NO_UNROLL
    for (int part = 0; part < kBandSlabs && work.has_column(part * kSlabColumns); ++part) {
      BandTail<T, kSlabColumns, Work> tail(work, part * kSlabColumns);
      JAXCONV_NO_UNROLL
      for (int band = 0; band < kBands; ++band) {
        const T* const slab =
            fill_slab<T>(band * kBandSlabs + part, [&](int i) { return pairs[i / 2]; });
        tail.template run<kSlabRows>(first_row(band) + warp() * kSlabRows, [&](int m, int n) {
          return load<Stored<T, kQuad>>(in_slab(slab, m, n));
        });
        warp_barrier();
      }
      tail.template fill_slot<kWarpgroupSize>(kTakesTurns ? work.slot() : 2 * work.slot() + index_,
                                              reinterpret_cast<Quad*>(ring_.slab(4 * index_)),
                                              [] { warpgroup_barrier(); });
    }
  }

  JAXCONV_DEVICE static void finish_slab(const Work& work, const float* slab, int row, int column) {
    constexpr int kPack = kResultPack<T, kPass>;
    constexpr int kRowLanes = kSlabColumns / kPack;
    constexpr int kPacks = kSlabRows * kRowLanes / kWarpSize;
    const int lane = thread_index() % kWarpSize;
    const int n = lane % kRowLanes * kPack;
    const int own_line = work.result_line(row + lane % kSlabRows);

    int64_t indices[kPacks];
    Pack<float, kPack> packs[kPacks];
    JAXCONV_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const int m = i * (kWarpSize / kRowLanes) + lane / kRowLanes;
      indices[i] = work.result_index(shuffle_xor(own_line, lane ^ m), column + n);
      JAXCONV_UNROLL
      for (int run = 0; run < kPack; run += 4) {
        const auto four = load_shared<Pack<float, 4>>(slab + slab_index(m, n + run));
        JAXCONV_UNROLL
        for (int k = 0; k < 4; ++k) packs[i].at[run + k] = four.at[k];
      }
    }
    if (work.has_column(column + n)) work.template finisher<kPack>(column + n)(indices, packs);
  }

  const Ring<kTile>& ring_;
  int index_;
  unsigned step_ = 0;
};

template <class T, int kTile, Pass kPass>
__global__ void __launch_bounds__(kWarpgroupSize + kConsumerWarps * kWarpSize, 1)
    warpgroup_gemm(const __grid_constant__ WgmmaParams params) {
  const Ring<kTile> ring;
  const auto for_each_tile = [&](const auto& visit) {
    unsigned ordinal = 0;
    JAXCONV_NO_UNROLL
    for (unsigned tile = block_index(); tile < static_cast<unsigned>(params.gemm.tiles);
         tile += block_count()) {
      visit(GemmWork<T, kTile, kPass>(params.gemm, static_cast<int>(tile)), ordinal++);
    }
  };
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    shrink_registers<kProducerRegisters>();
    Producer<T, kTile, kPass> producer(params, ring);
    if (thread_index() == 0)
      for_each_tile([&](const auto& work, unsigned) { producer.copy_tile(work); });
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer<T, kTile, kPass> consumer(ring, warpgroup - 1);
    for_each_tile([&](const auto& work, unsigned ordinal) { consumer.take_tile(work, ordinal); });
  }
}

}  // namespace

void wgmma(const Job& job) {
  const GemmTile& tile = kGemmTiles[job.plan.shape];
  const GemmShape shape(job.call.problem, tile);
  const Problem& problem = shape.problem;
  Matrices b{job.call.b, problem.filters() * problem.taps(), problem.group_inputs,
             problem.outputs()};
  if (shape.is_wgrad()) {
    b = {job.call.b, problem.replicas, problem.output_pixels(), problem.outputs()};
  } else if (problem.pass == Pass::kFprop && problem.type == DType::kFloat32) {
    b = transpose(b, job.workspace, job.stream);
  }
  with_gemm_kernel<Engine::kWgmma>(job, [&]<class T, int kTile, Pass kPass>() {
    if constexpr (sizeof(T) == 2 || kPass != Pass::kWgrad) {
      WgmmaParams params{{}, {}, WindowBounds(shape.geometry), gemm_params(job)};
      if (!job.stream.only_loads) {
        params.a =
            windows_map(job.call.a, problem, shape.geometry, shape.is_wgrad() ? kPanel : tile.rows);
        params.b =
            matrices_map(b, problem.type, kRowsOfBAlongDepth<T, kPass> ? tile.columns : kPanel);
      }
      launch("wgmma", warpgroup_gemm<T, kTile, kPass>, gemm_launch(job), params);
    }
  });
}

}  // namespace jaxconv::cuda
