// wgrad of thin layers on tensor cores. A warp keeps a band of a bundle's filter in its fragments,
// over all the tiles of a split. The sums where the filter has its zeros are dropped.
#include <ptx.cuh>

#include "cuda/algorithms/mma/launch_bundles.cuh"

namespace jaxconv::cuda {
namespace {

template <class T, int kFragments>
class Band {
 public:
  static constexpr int kStepPositions = 2 * kChunk<T>;

  // It starts at `row` of the bundle's filter, and at `source` and `dy` in the staged tiles.
  JAXCONV_DEVICE Band(const BundleParams& params, int row, const T* source, const T* dy)
      : params_(params), row_(row) {
    JAXCONV_UNROLL
    for (int i = 0; i < kRowFragments * kLaneRows; ++i) {
      const int own = row + (kIsShort ? 16 * i + (lane() & 8) : 8 * i + lane() / 4);
      rows_[i] = source + chunk_offset<T>(params, own / kChunk<T>) + own % kChunk<T>;
    }
    const int pitch = params.layout.dy.pixel.pitch;
    dy_ = dy + (kIsShort ? lane() % 16 * pitch + lane() / 16 * 8 : lane() % 4 * pitch + lane() / 4);
  }

  // Adds kStepPositions positions. `offsets` has theirs in the staged source.
  JAXCONV_DEVICE void add(const int* offsets, int position) {
    const int pitch = params_.layout.dy.pixel.pitch;
    const T* dy = dy_ + position * pitch;
    uint32_t b[kFragments / 2][4];
    JAXCONV_UNROLL
    for (int n = 0; n < kFragments / 2; ++n) {
      if constexpr (kIsShort) {
        load_matrices<true>(b[n], dy + 16 * n);
      } else {
        JAXCONV_UNROLL
        for (int i = 0; i < 4; ++i)
          b[n][i] = load_shared<uint32_t>(dy + i % 2 * 4 * pitch + 16 * n + i / 2 * 8);
        round_if_tf32<T>(b[n]);
      }
    }
    int own[kLaneRows];
    JAXCONV_UNROLL
    for (int i = 0; i < kLaneRows; ++i)
      own[i] = load_shared<int>(offsets + position +
                                (kIsShort ? lane() % 8 + lane() / 16 * 8 : lane() % 4 + 4 * i));

    // A shorter band multiplies rows that it then drops: a branch here would cost more.
    JAXCONV_UNROLL
    for (int m = 0; m < kRowFragments; ++m) {
      uint32_t a[4];
      if constexpr (kIsShort) {
        load_matrices<true>(a, rows_[m] + own[0]);
      } else {
        JAXCONV_UNROLL
        for (int i = 0; i < 4; ++i) a[i] = load_shared<uint32_t>(rows_[2 * m + i % 2] + own[i / 2]);
        round_if_tf32<T>(a);
      }
      JAXCONV_UNROLL
      for (int n = 0; n < kFragments; ++n)
        mma_16x8<T>(sums_[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
    }
  }

  // The phases of a row have the same weights, so each has a partial sum of its own.
  JAXCONV_DEVICE void finish(int64_t sharer, int64_t replica, int bundle, int first_column) const {
    const Bundles& bundles = params_.bundles;
    const Geometry& geometry = bundles.geometry;
    JAXCONV_NO_UNROLL
    for (int half = 0; half < 2 * params_.layout.band_fragments; ++half) {
      const Term term = nth_term<T>(bundles, row_ + 8 * half + lane() / 4);
      // Only the narrowest tile has phases. In the others a row's weights follow each other in w.
      const int start = geometry.sources.quotient(term.source) * geometry.targets.value;
      const int start_index = weight_index(bundles, bundle, term, start);
      JAXCONV_UNROLL
      for (int n = 0; n < 2 * kFragments; ++n) {
        const int column = first_column + n / 2 * 8 + lane() % 4 * 2 + n % 2;
        const bool in_row = start_index >= 0 && within(column - start, geometry.targets.value);
        const int index = kFragments == 2 ? weight_index(bundles, bundle, term, column)
                          : in_row        ? start_index + column - start
                                          : -1;
        const int64_t partial =
            sharer * geometry.phases + (kFragments == 2 ? bundles.targets.quotient(column) : 0);
        float value = 0;
        JAXCONV_UNROLL
        for (int m = 0; m < 2 * kRowFragments; ++m) {
          const float sum = sums_[m / 2][n / 2][m % 2 * 2 + n % 2];
          value = m == half ? sum : value;
        }
        if (index < 0) continue;
        GradientFinisher<T, 1>(params_.results)(
            (partial * params_.replicas.value + replica) * geometry.filter_size + index, {value});
      }
    }
  }

 private:
  static constexpr int kRowFragments = row_fragments(kFragments);
  // ldmatrix transposes only 16-bit values. For TF32 a lane loads two rows at two positions itself.
  static constexpr bool kIsShort = sizeof(T) == 2;
  static constexpr int kLaneRows = kIsShort ? 1 : 2;

  JAXCONV_DEVICE static int lane() { return thread_index() % kWarpSize; }

  const BundleParams& params_;
  int row_;
  const T* rows_[kRowFragments * kLaneRows];
  const T* dy_;
  float sums_[kRowFragments][kFragments][4] = {};
};

template <class T, int kFragments>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_halos_by_dy(const __grid_constant__ BundleParams params) {
  if constexpr (kHasAmpereInstructions) {
    const Bundles& bundles = params.bundles;
    const Geometry& geometry = bundles.geometry;
    const BundleLayout& layout = params.layout;
    int split = block_index();
    const int set = layout.teams.sets.pop(split);
    const int column = bundles.column_tiles.pop(split) * 8 * kFragments;
    const int first_bundle = layout.slabs.pop(split) * layout.units.value;
    const int64_t replica = params.replicas.pop(split);

    int sharer = thread_index() / kWarpSize;
    int task = layout.teams.tasks.pop(sharer) + set * layout.teams.tasks.value;
    const bool has_task = sharer < params.sharers && task < layout.teams.all_tasks;
    const int unit = layout.units.pop(task);
    const bool works = has_task && first_bundle + unit < bundles.count.value;

    auto* const dy = reinterpret_cast<T*>(shared_memory<uint8_t>() + layout.other_start);
    auto* const offsets = reinterpret_cast<int*>(shared_memory<uint8_t>() + layout.table_start);
    for (int i = thread_index(); i < layout.halo.size; i += layout.source.threads)
      offsets[i] = position_offset(layout, i);
    Band<T, kFragments> band(params, task * layout.band_fragments * 16,
                             shared_memory<T>() + unit * bundles.sources.value,
                             dy + unit * bundles.targets.value);
    const int channel = first_bundle * bundles.targets.value + column;

    JAXCONV_NO_UNROLL
    for (int64_t index = params.first_split + split; index < layout.halo.tiles;
         index += params.all_splits) {
      const Tile tile(geometry, layout.halo, static_cast<int>(index));
      stage_source<T>(params, tile, replica, first_bundle);
      stage_chunks(dy, layout.dy,
                   tile.target(static_cast<const T*>(params.other) +
                                   replica * geometry.target_size + channel,
                               geometry.phases * geometry.target_channels - channel));
      wait_until_staged();
      constexpr int kStep = Band<T, kFragments>::kStepPositions;
      JAXCONV_NO_UNROLL
      for (int position = sharer * kStep; works && position < layout.halo.size;
           position += params.sharers * kStep)
        band.add(offsets, position);
      block_barrier();  // no warp still reads this tile
    }
    if (works)
      band.finish(int64_t{split} * params.sharers + sharer, replica, first_bundle + unit, column);
  }
}

}  // namespace

void mma_halo_wgrad(const Job& job) {
  const BundleParams params = bundle_params(job);
  with_bundle_kernel(job.call.problem, params.bundles, [&]<class T, int kFragments>() {
    launch("mma wgrad", multiply_halos_by_dy<T, kFragments>, halo_launch(job), params);
  });
}

}  // namespace jaxconv::cuda
