// Takes the moments of fprop's result as it is written, while its pixels are still in L1.
//
// An algorithm cuts the pixels into numbered pieces. One thread writes some columns of a piece, a
// sample after another. Each piece has bands of its own, so the sums do not depend on scheduling.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "core/affine.h"
#include "cpu/algorithms/normalization/band_sums.h"
#include "cpu/runtime/isa.h"

namespace jaxconv::cpu {

inline Moments moments_of(const Call& call) {
  const Problem& problem = call.problem;
  const int64_t channels = problem.result_channels();
  return {{call.epilogue.result, call.epilogue.type, problem.batch,
           problem.result_size() / (problem.batch * channels), channels},
          false,
          call.epilogue.moments};
}

// What the threads share. It does nothing if the call wants no moments.
class Ledger {
 public:
  // A sample lies in at most `pieces` consecutive pieces, with at most `pixels` in each.
  Ledger(const Call& call, int64_t pieces, int64_t pixels)
      : pieces_(pieces), piece_bands_(ceil_div(pixels, kMaxBandRows)) {
    if (!call.epilogue.moments) return;
    const Moments job = moments_of(call);
    result_ = job.x;
    bands_.emplace(job, pieces_ * piece_bands_, result_.channels);
  }

  // The pieces are regions.
  Ledger(const Call& call, const Coordinates& region, const Coordinates& positions)
      : Ledger(call, volume(grid_of(positions, region)) / ceil_div(positions[0], region[0]),
               volume(region) / region[0]) {}

  void close(const Pool& pool) const {
    if (bands_) bands_->combine(pool);
  }

 private:
  friend class Tally;

  int64_t first_band(int64_t sample, int64_t piece) const {
    return (sample * pieces_ + piece % pieces_) * piece_bands_;
  }

  int64_t pieces_;
  int64_t piece_bands_;
  Activations result_{};
  std::optional<BandSums> bands_;
};

// For one thread. It sums into memory of its own, since whole vectors would overlap another's
// columns.
class Tally {
 public:
  explicit Tally(Ledger& ledger)
      : ledger_(ledger),
        pitch_(round_up(ledger.result_.channels, kLineBytes / sizeof(float))),
        sums_(3 * pitch_) {}

  void start(int64_t piece, Range columns) {
    piece_ = piece;
    columns_ = columns;
    sample_end_ = 0;
  }

  // These pixels have been written. Their offsets in the result are from `first`, to column 0.
  void add(int64_t first, std::span<const int64_t> pixels) {
    if (!ledger_.bands_) return;
    for (const int64_t pixel : pixels) {
      if (first + pixel >= sample_end_) enter_sample(first + pixel);
      waiting_[waiting_count_++] = first + pixel;
      if (waiting_count_ < kWaiting) continue;
      sum_waiting();
      if (rows_ == kMaxBandRows) finish();
    }
  }

  // Hands in the current band. It must follow the last pixel of a piece.
  void finish() {
    if (waiting_count_ > 0) sum_waiting();
    if (rows_ == 0 || !ledger_.bands_) return;
    BandSums& bands = *ledger_.bands_;
    for (int i = 0; i < 3; ++i) {
      std::copy_n(sums(i), columns_.size(), bands.sums(band_, i) + columns_.begin);
    }
    if (columns_.begin == 0) bands.set_rows(band_, rows_);
    rows_ = 0;
    ++band_;
  }

 private:
  static constexpr int64_t kWaiting = 16;
  static_assert(kMaxBandRows % kWaiting == 0);

  float* sums(int i) const { return sums_.data() + i * pitch_; }

  void enter_sample(int64_t offset) {
    finish();
    const int64_t size = ledger_.result_.pixels * ledger_.result_.channels;
    band_ = ledger_.first_band(offset / size, piece_);
    sample_end_ = (offset / size + 1) * size;
  }

  void sum_waiting() {
    streaming_kernels(ledger_.result_.type)
        .column_moments({.x = ledger_.result_.data,
                         .first = columns_.begin,
                         .rows = waiting_.data(),
                         .count = waiting_count_,
                         .columns = columns_.size(),
                         .starts = rows_ == 0,
                         .sums = {sums(0), sums(1), sums(2)}});
    rows_ += std::exchange(waiting_count_, 0);
  }

  Ledger& ledger_;
  int64_t pitch_;
  AlignedArray<float> sums_;
  int64_t piece_ = 0;
  Range columns_;
  int64_t sample_end_ = 0;  // an offset in the result
  int64_t band_ = 0;
  int64_t rows_ = 0;  // that the band has summed
  std::array<int64_t, kWaiting> waiting_{};
  int64_t waiting_count_ = 0;
};

}  // namespace jaxconv::cpu
