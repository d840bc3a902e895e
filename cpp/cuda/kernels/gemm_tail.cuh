// The tail of a GEMM tile whose sums are in shared memory.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/gemm_work.cuh"

namespace jaxconv::cuda {

// Asks L2 for what the tail will read, so that it arrives during the main loop. The threads are
// numbered from 0 modulo their count.
template <class T, int kColumns, class Work>
JAXCONV_DEVICE void prefetch_tail(const Work& work, int first_row, int rows, int threads) {
  constexpr int kLine = 128 / sizeof(T);
  if (!work.tail().reads_images) return;
  const Tail& tail = work.tail().tail;
  JAXCONV_NO_UNROLL
  for (int m = thread_index() % threads; m < rows; m += threads) {
    const int line = work.result_line(first_row + m);
    JAXCONV_NO_UNROLL
    for (int n = 0; line >= 0 && n < kColumns && work.has_column(n); n += kLine) {
      const auto from = [&](const void* image) {
        if (image) prefetch(static_cast<const T*>(image) + work.result_index(line, n));
      };
      from(tail.addend);
      from(tail.input);
      from(tail.gate);
    }
  }
}

// kColumns of a tile. A warp's lanes take their quads, and share out the rows.
template <class T, int kColumns, class Work>
class BandTail {
 public:
  JAXCONV_DEVICE BandTail(const Work& work, int column)
      : work_(work),
        column_(column),
        runner_(work.tail(), work.replica(), channel_of(lane() % kUnits)) {}

  // The whole warp must call it. sums(m, n) gives the rounded quad at row m and column n of the
  // band.
  template <int kRows, class Sums>
  JAXCONV_DEVICE void run(int row, const Sums& sums) {
    static_assert(kWarpSize % kRows == 0 && kRows / kSharers % 4 == 0);
    const int own_line = work_.result_line(row + lane() % kRows);
    const int n = lane() % kUnits * kQuad;
    const auto nth_row = [](int i) { return i * kSharers + lane() / kUnits; };
    runner_.run(
        kRows / kSharers,
        [&](int i) {
          const int line = shuffle_xor(own_line, lane() ^ nth_row(i));
          return work_.has_column(column_ + n) ? line : -1;
        },
        [&](int i) { return sums(nth_row(i), n); });
  }

  // All the kTeam threads that meet at the barrier must call it. The scratch may still be in use.
  template <int kTeam, class Barrier>
  JAXCONV_DEVICE void fill_slot(int slot, Quad* scratch, const Barrier& barrier) const {
    if (work_.tail().sums == 0) return;
    barrier();
    runner_.leave_totals(scratch + thread_index() % kTeam, kTeam);
    barrier();
    fill_slots(work_.tail(), work_.replica(), scratch, kUnits, kTeam / kUnits, kTeam,
               [&](int unit) { return Slot{slot, channel_of(unit)}; });
    barrier();
  }

 private:
  static constexpr int kUnits = kColumns / kQuad;
  static constexpr int kSharers = kWarpSize / kUnits;

  JAXCONV_DEVICE static int lane() { return thread_index() % kWarpSize; }
  JAXCONV_DEVICE int channel_of(int unit) const {
    const int n = column_ + unit * kQuad;
    return work_.has_column(n) ? work_.channel(n) : -1;
  }

  const Work& work_;
  int column_;
  TailRunner<T> runner_;
};

}  // namespace jaxconv::cuda
