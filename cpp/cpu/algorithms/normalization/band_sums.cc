#include "cpu/algorithms/normalization/band_sums.h"

#include <algorithm>

namespace jaxconv::cpu {

void BandSums::combine(const Pool& pool) const {
  parallel_for(pool.for_copying(std::ssize(rows_) * pitch_), job_.x.samples,
               [&](int64_t begin, int64_t end) {
                 for (int64_t sample = begin; sample < end; ++sample) combine_sample(sample);
               });
}

// Moves each band's sums to the origin of the first, in double precision.
void BandSums::combine_sample(int64_t sample) const {
  const int64_t channels = job_.x.channels;
  const float* origins = nullptr;
  std::vector<double> totals(channels);
  std::vector<double> squares(channels);
  for (int64_t band = sample * per_sample_; band < (sample + 1) * per_sample_; ++band) {
    if (rows_[band] == 0) continue;
    if (!origins) origins = sums(band, 0);
    const auto rows = static_cast<double>(rows_[band]);
    for (int64_t pixel = 0; pixel < columns_; pixel += channels) {
      const float* own = sums(band, 0) + pixel;
      for (int64_t c = 0; c < channels; ++c) {
        const double move = double{own[c]} - origins[c];
        totals[c] += own[pitch_ + c] + rows * move;
        squares[c] += own[2 * pitch_ + c] + move * (2.0 * own[pitch_ + c] + rows * move);
      }
    }
  }
  const auto count = static_cast<double>(job_.x.pixels);
  float* result = job_.result + sample * 2 * channels;
  for (int64_t c = 0; c < channels; ++c) {
    result[c] = static_cast<float>(totals[c] + count * origins[c]);
    result[channels + c] =
        static_cast<float>(std::max(squares[c] - totals[c] * totals[c] / count, 0.0));
  }
}

}  // namespace jaxconv::cpu
