#include "cpu/algorithms/operations.h"

namespace jaxconv::cpu {

// A band of the result stays in L1 until all parts have been copied into it.
void concatenate(const Concatenation& job, const Pool& pool) {
  constexpr int64_t kBandWords = 4096;
  const int64_t height = ceil_div(kBandWords, job.words);
  const Kernels<int32_t>& kernels = current_isa().kernels->int32;
  share_out(pool.for_streaming(job.pixels * job.words), ceil_div(job.pixels, height),
            [&](const Share& share) {
              share.for_each([&](int64_t band) {
                const Range pixels = nth_piece(band, height, job.pixels);
                int32_t* target = static_cast<int32_t*>(job.result) + pixels.begin * job.words;
                for (const auto [data, words] : job.parts) {
                  kernels.copy({.source = data,
                                .type = DType::kInt32,
                                .first = pixels.begin * words,
                                .row_pitch = words,
                                .column_pitch = 1,
                                .picks = nullptr,
                                .target = target,
                                .target_pitch = job.words,
                                .rows = pixels.size(),
                                .columns = words,
                                .padded_columns = words});
                  target += words;
                }
              });
            });
}

}  // namespace jaxconv::cpu
