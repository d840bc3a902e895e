// The moments of each channel, as partial sums over bands of a sample's pixels. The threads fill in
// the bands in any order. They are then combined in a fixed one.
#pragma once

#include <vector>

#include "core/affine.h"
#include "cpu/runtime/parallel.h"
#include "cpu/runtime/scratch.h"

namespace jaxconv::cpu {

inline constexpr int64_t kMaxBandRows = 256;  // keeps a running sum in float32 accurate

class BandSums {
 public:
  // A band's rows have `columns` elements, which may be those of several pixels.
  BandSums(const Moments& job, int64_t per_sample, int64_t columns)
      : job_(job),
        per_sample_(per_sample),
        columns_(columns),
        pitch_(round_up(columns, kLineBytes / sizeof(float))),
        sums_(Use::kMoments, job.x.samples * per_sample * 3 * pitch_),
        rows_(job.x.samples * per_sample) {}

  // One of the three arrays of ColumnMoments.
  float* sums(int64_t band, int i) const { return sums_.data() + (band * 3 + i) * pitch_; }
  void set_rows(int64_t band, int64_t rows) { rows_[band] = rows; }  // or else it is left out

  void combine(const Pool& pool) const;

 private:
  void combine_sample(int64_t sample) const;

  Moments job_;
  int64_t per_sample_;
  int64_t columns_;
  int64_t pitch_;
  Scratch<float> sums_;
  std::vector<int64_t> rows_;
};

}  // namespace jaxconv::cpu
