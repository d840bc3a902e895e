#include <vector>

#include "cpu/algorithms/normalization/band_sums.h"
#include "cpu/algorithms/normalization/bands.h"
#include "cpu/algorithms/operations.h"

namespace jaxconv::cpu {
namespace {

void by_row(const Moments& job, const StreamingKernels& kernels, const Pool& pool) {
  const Bands bands(job.x, false, false);
  parallel_for(pool, bands.count(), [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      float* sums =
          job.result + bands.sample_of(band) * 2 * job.x.pixels + bands.rows_in_sample(band).begin;
      kernels.row_moments({bands.rows(band), job.x.data, {sums, sums + job.x.pixels}});
    }
  });
}

void by_column(const Moments& job, const StreamingKernels& kernels, const Pool& pool) {
  const Bands bands(job.x, true, true);
  const std::vector<int64_t> offsets = multiples_of(bands.columns(), bands.rows(0).count);
  BandSums partial(job, bands.per_sample(), bands.columns());
  parallel_for(pool, bands.count(), [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      const Rows rows = bands.rows(band);
      kernels.column_moments(
          {.x = job.x.data,
           .first = rows.first,
           .rows = offsets.data(),
           .count = rows.count,
           .columns = rows.columns,
           .starts = true,
           .sums = {partial.sums(band, 0), partial.sums(band, 1), partial.sums(band, 2)}});
      partial.set_rows(band, rows.count);
    }
  });
  partial.combine(pool);
}

}  // namespace

void moments(const Moments& job, const Pool& pool) {
  (job.by_row ? by_row : by_column)(job, streaming_kernels(job.x.type),
                                    pool.for_streaming(job.x.size()));
}

}  // namespace jaxconv::cpu
