#include <vector>

#include "cpu/algorithms/normalization/bands.h"
#include "cpu/algorithms/operations.h"
#include "cpu/runtime/scratch.h"

namespace jaxconv::cpu {
namespace {

void by_row(const Moments& job, const StreamingKernels& kernels, const Pool& pool) {
  const Bands bands(job.x, false, false);
  parallel_for(pool, bands.count(), [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      float* sums =
          job.result + bands.sample_of(band) * 2 * job.x.pixels + bands.rows_in_sample(band).begin;
      kernels.row_moments({bands.rows(band), job.x.data, {sums, sums + job.x.pixels, nullptr}});
    }
  });
}

// Moves each band's sums to the origin of the first, in double precision.
void combine(const Bands& bands, int64_t sample, int64_t channels, const float* partials,
             float* result) {
  const int64_t pitch = bands.padded_columns();
  const int64_t first = sample * bands.per_sample();
  const float* origins = partials + first * 3 * pitch;
  std::vector<double> sums(channels);
  std::vector<double> squares(channels);
  double count = 0;
  for (int64_t band = first; band < first + bands.per_sample(); ++band) {
    const auto rows = static_cast<double>(bands.rows(band).count);
    for (int64_t pixel = 0; pixel < bands.pixels_per_row(); ++pixel, count += rows) {
      const float* own = partials + band * 3 * pitch + pixel * channels;
      for (int64_t c = 0; c < channels; ++c) {
        const double move = double{own[c]} - origins[c];
        sums[c] += own[pitch + c] + rows * move;
        squares[c] += own[2 * pitch + c] + move * (2.0 * own[pitch + c] + rows * move);
      }
    }
  }
  for (int64_t c = 0; c < channels; ++c) {
    result[c] = static_cast<float>(sums[c] + count * origins[c]);
    result[channels + c] =
        static_cast<float>(std::max(squares[c] - sums[c] * sums[c] / count, 0.0));
  }
}

void by_column(const Moments& job, const StreamingKernels& kernels, const Pool& pool) {
  const Bands bands(job.x, true, true);
  const int64_t pitch = bands.padded_columns();
  const Scratch<float> partials(Use::kShared, bands.count() * 3 * pitch);
  parallel_for(pool, bands.count(), [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      float* sums = partials.data() + band * 3 * pitch;
      kernels.column_moments(
          {bands.rows(band), job.x.data, {sums, sums + pitch, sums + 2 * pitch}});
    }
  });
  parallel_for(pool.for_copying(bands.count() * pitch), job.x.samples,
               [&](int64_t begin, int64_t end) {
                 for (int64_t sample = begin; sample < end; ++sample) {
                   combine(bands, sample, job.x.channels, partials.data(),
                           job.result + sample * 2 * job.x.channels);
                 }
               });
}

}  // namespace

void moments(const Moments& job, const Pool& pool) {
  (job.by_row ? by_row : by_column)(job, streaming_kernels(job.x.type),
                                    pool.for_streaming(job.x.size()));
}

}  // namespace jaxconv::cpu
