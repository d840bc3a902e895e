#include <vector>

#include "cpu/algorithms/normalization/bands.h"
#include "cpu/algorithms/operations.h"
#include "cpu/runtime/scratch.h"

namespace jaxconv::cpu {
namespace {

// Describes one band after another to the kernels. For one thread.
class BandJobs {
 public:
  BandJobs(const Affine& affine, const Bands& bands)
      : affine_(affine), bands_(bands), coefficients_(kCoefficients * bands.padded_columns()) {}

  AffineRows operator()(int64_t band, const void* dy, void* result) {
    if (bands_.sample_of(band) != sample_) repeat_coefficients(bands_.sample_of(band));
    AffineRows job{bands_.rows(band),
                   affine_.activation,
                   affine_.x.data,
                   affine_.residual,
                   dy,
                   result,
                   {},
                   {},
                   {},
                   {}};
    for (int i = 0; i < kCoefficients; ++i) job.coefficients[i] = repeated(i);
    for (int i = 0; i < kRowCoefficients && affine_.row_coefficients; ++i) {
      job.row_coefficients[i] = affine_.row_coefficients + row_offset(band, i);
    }
    return job;
  }

  int64_t row_offset(int64_t band, int coefficient) const {
    return (bands_.sample_of(band) * kRowCoefficients + coefficient) * affine_.x.pixels +
           bands_.rows_in_sample(band).begin;
  }

 private:
  float* repeated(int i) const { return coefficients_.data() + i * bands_.padded_columns(); }

  void repeat_coefficients(int64_t sample) {
    sample_ = sample;
    const int64_t channels = affine_.x.channels;
    for (int i = 0; i < kCoefficients; ++i) {
      const float* own = affine_.coefficients + (sample * kCoefficients + i) * channels;
      for (int64_t at = 0; at < bands_.columns(); at += channels) {
        std::copy_n(own, channels, repeated(i) + at);
      }
      std::fill(repeated(i) + bands_.columns(), repeated(i + 1), 0.0F);
    }
  }

  const Affine& affine_;
  const Bands& bands_;
  AlignedArray<float> coefficients_;  // for each pixel of a row
  int64_t sample_ = -1;
};

void add_up(const Affine& job, const Bands& bands, int64_t sample, const float* partials,
            float* cotangents) {
  const int64_t channels = job.x.channels;
  const int64_t first = sample * bands.per_sample();
  for (int i = 0; i < kCoefficients; ++i) {
    std::vector<double> sums(channels);
    for (int64_t band = first; band < first + bands.per_sample(); ++band) {
      const float* own = partials + (band * kCoefficients + i) * bands.padded_columns();
      for (int64_t at = 0; at < bands.columns(); at += channels) {
        for (int64_t c = 0; c < channels; ++c) sums[c] += own[at + c];
      }
    }
    std::ranges::copy(sums, cotangents + (sample * kCoefficients + i) * channels);
  }
  float* centres = cotangents + sample * kCoefficients * channels;
  const float* scales = job.coefficients + (sample * kCoefficients + 1) * channels;
  for (int64_t c = 0; c < channels; ++c) centres[c] *= -scales[c];
}

}  // namespace

void affine(const Affine& job, void* y, const Pool& pool) {
  const Bands bands(job.x, !job.row_coefficients, false);
  const auto kernel = streaming_kernels(job.x.type).affine;
  share_out(pool.for_streaming(job.x.size()), bands.count(), [&](const Share& share) {
    BandJobs jobs(job, bands);
    share.for_each([&](int64_t band) { kernel(jobs(band, nullptr, y)); });
  });
}

void affine_gradient(const Affine& job, const AffineGradient& gradient, const Pool& pool) {
  const Bands bands(job.x, !job.row_coefficients, true);
  const auto kernel = streaming_kernels(job.x.type).affine_gradient;
  const int64_t pitch = bands.padded_columns();
  const Scratch<float> partials(Use::kShared, bands.count() * kCoefficients * pitch);
  share_out(pool.for_streaming(job.x.size()), bands.count(), [&](const Share& share) {
    BandJobs jobs(job, bands);
    share.for_each([&](int64_t band) {
      AffineRows rows = jobs(band, gradient.dy, gradient.dz);
      float* sums = partials.data() + band * kCoefficients * pitch;
      std::fill_n(sums, kCoefficients * pitch, 0.0F);
      for (int i = 0; i < kCoefficients; ++i) rows.column_sums[i] = sums + i * pitch;
      for (int i = 0; i < kRowCoefficients && job.row_coefficients; ++i) {
        rows.row_sums[i] = gradient.row_coefficients + jobs.row_offset(band, i);
      }
      kernel(rows);
    });
  });
  parallel_for(pool.for_copying(bands.count() * pitch), job.x.samples,
               [&](int64_t begin, int64_t end) {
                 for (int64_t sample = begin; sample < end; ++sample) {
                   add_up(job, bands, sample, partials.data(), gradient.coefficients);
                 }
               });
}

}  // namespace jaxconv::cpu
