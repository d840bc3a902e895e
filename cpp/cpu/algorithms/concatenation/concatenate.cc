#include "cpu/algorithms/operations.h"

namespace jaxconv::cpu {
namespace {

// `target` points to the part's words in the first pixel of the result.
void copy_part(const Concatenation& job, const Concatenation::Part& part, Range pixels,
               int32_t* target) {
  const auto copy = [&](int64_t source_pixel, int64_t pixel, int64_t count, int64_t step) {
    current_isa().kernels->int32.copy({.source = part.data,
                                       .type = DType::kInt32,
                                       .first = source_pixel * part.words,
                                       .row_pitch = part.words,
                                       .column_pitch = 1,
                                       .picks = nullptr,
                                       .target = target + pixel * job.words,
                                       .target_pitch = step * job.words,
                                       .rows = count,
                                       .columns = part.words,
                                       .padded_columns = part.words});
  };
  const int64_t step = part.column_factor;
  if (step == 1 && part.row_factor == 1) return copy(pixels.begin, pixels.begin, pixels.size(), 1);

  for (int64_t begin = pixels.begin, end = 0; begin < pixels.end; begin = end) {
    const int64_t row = begin / job.columns;
    const int64_t source_row = row / part.row_factor * (job.columns / step);
    end = std::min(pixels.end, (row + 1) * job.columns);
    for (int64_t pixel = begin; pixel < std::min(end, begin + step); ++pixel)
      copy(source_row + pixel % job.columns / step, pixel, ceil_div(end - pixel, step), step);
  }
}

}  // namespace

// A band of the result stays in L1 until all parts have been copied into it.
void concatenate(const Concatenation& job, const Pool& pool) {
  constexpr int64_t kBandWords = 4096;
  const int64_t height = ceil_div(kBandWords, job.words);
  share_out(pool.for_streaming(job.pixels * job.words), ceil_div(job.pixels, height),
            [&](const Share& share) {
              share.for_each([&](int64_t band) {
                auto* target = static_cast<int32_t*>(job.result);
                for (const Concatenation::Part& part : job.parts) {
                  copy_part(job, part, nth_piece(band, height, job.pixels), target);
                  target += part.words;
                }
              });
            });
}

}  // namespace jaxconv::cpu
