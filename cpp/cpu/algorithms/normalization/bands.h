// Cuts each sample into bands of rows, which the threads share out.
//
// A row holds several pixels where one has few channels, or would leave a ragged vector. The cut
// depends on the shape alone, so sums have the same order on any number of threads.
#pragma once

#include <algorithm>

#include "core/affine.h"
#include "cpu/algorithms/normalization/band_sums.h"
#include "cpu/kernels/streaming.h"
#include "cpu/planning/ranges.h"

namespace jaxconv::cpu {

class Bands {
 public:
  // Bands that leave sums behind are taller, so that those are few beside their elements.
  Bands(const Activations& x, bool joins_pixels, bool leaves_sums)
      : x_(x), pixels_per_row_(joins_pixels ? pixels_to_join(x) : 1) {
    const int64_t wanted =
        std::clamp<int64_t>((1 << 15) / columns(), leaves_sums ? 64 : 1, kMaxBandRows);
    height_ = even_piece(rows_per_sample(), wanted);
  }

  int64_t columns() const { return pixels_per_row_ * x_.channels; }
  int64_t padded_columns() const { return round_up(columns(), kLine); }
  int64_t per_sample() const { return ceil_div(rows_per_sample(), height_); }
  int64_t count() const { return x_.samples * per_sample(); }

  int64_t sample_of(int64_t band) const { return band / per_sample(); }
  Range rows_in_sample(int64_t band) const {
    return nth_piece(band % per_sample(), height_, rows_per_sample());
  }
  Rows rows(int64_t band) const {
    const Range range = rows_in_sample(band);
    return {(sample_of(band) * rows_per_sample() + range.begin) * columns(), range.size(),
            columns()};
  }

 private:
  static constexpr int64_t kLine = kLineBytes / sizeof(float);

  // A short row would wait for its own sums of the row before.
  static int64_t pixels_to_join(const Activations& x) {
    int64_t pixels = 1;
    const auto is_good = [&] {
      return pixels * x.channels % kLine == 0 && pixels * x.channels >= 64;
    };
    while (!is_good() && x.pixels % (2 * pixels) == 0) pixels *= 2;
    return pixels;
  }

  int64_t rows_per_sample() const { return x_.pixels / pixels_per_row_; }

  Activations x_;
  int64_t pixels_per_row_;
  int64_t height_ = 1;
};

}  // namespace jaxconv::cpu
