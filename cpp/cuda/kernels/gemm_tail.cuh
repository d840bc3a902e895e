// The tail of a GEMM tile, whose sums pass through shared memory so that a thread gets 16 bytes of
// neighbouring channels.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/gemm_work.cuh"
#include "cuda/kernels/tail.cuh"

namespace jaxconv::cuda {

// Asks L2 for what the tail will read, so that it arrives during the main loop. The threads are
// numbered from 0 modulo their count.
template <class Tail, int kColumns, class Work>
JAXCONV_DEVICE void prefetch_tail(const TailParams& params, const Work& work, int first_row,
                                  int rows, int threads) {
  constexpr int kLine = 128 / sizeof(typename Tail::Head);
  if constexpr (Tail::kReadsImages) {
    JAXCONV_NO_UNROLL
    for (int m = thread_index() % threads; m < rows; m += threads) {
      const int line = work.result_line(first_row + m);
      JAXCONV_NO_UNROLL
      for (int n = 0; line >= 0 && n < kColumns && work.has_column(n); n += kLine)
        TailRunner<Tail, 1, 1>(params, work.replica(), work.channel(n)).ask_for(line);
    }
  }
}

// kColumns of a tile. A warp's lanes take kChannels each, and share out the rows.
template <class Tail, int kChannels, int kColumns, class Work>
class BandTail {
  static constexpr int kUnits = kColumns / kChannels;
  static constexpr int kSharers = kWarpSize / kUnits;
  static constexpr int kOwnRows = 4;
  using Runner = TailRunner<Tail, kChannels, kOwnRows, kUnits>;

 public:
  static constexpr int kRowsAtOnce = kOwnRows * kSharers;

  JAXCONV_DEVICE BandTail(const TailParams& params, const Work& work, int column)
      : params_(params),
        work_(work),
        column_(column),
        runner_(params, work.replica(), channel_at(own_column())) {}

  // The whole warp must call these. The band has up to 32 rows, from that one of the tile on.
  JAXCONV_DEVICE void start_band(int row, int rows) {
    own_line_ = work_.result_line(row + lane() % rows);
  }

  // Starts the loads for kRowsAtOnce rows of the band.
  JAXCONV_DEVICE void fetch(int first) {
    runner_.fetch([&](int r) {
      const int line = shuffle_xor(own_line_, lane() ^ (first + nth_row(r)));
      return Line(line, line >= 0 && work_.has_column(column_ + own_column()));
    });
  }

  // sums(m, n) gives those from row m and column n of the band.
  template <class Sums>
  JAXCONV_DEVICE void finish(int first, const Sums& sums) {
    runner_.finish([&](int r) { return sums(first + nth_row(r), own_column()); });
  }

  // All the kTeam threads that meet at the barrier must call it. The scratch may still be in use,
  // and has room for 128 bytes of each thread.
  template <int kTeam, class Barrier>
  JAXCONV_DEVICE void fill_slot(int slot, float* scratch, const Barrier& barrier) const {
    constexpr int kSumsAtOnce = 32 / kChannels;
    JAXCONV_UNROLL
    for (int first = 0; first < Tail::kSums; first += kSumsAtOnce) {
      const int count = lesser(Tail::kSums - first, kSumsAtOnce);
      barrier();
      auto* const own =
          reinterpret_cast<typename Runner::Values*>(scratch) + thread_index() % kTeam;
      runner_.leave_totals(own, kTeam, first, count);
      barrier();
      fill_slots<Tail>(
          params_, work_.replica(), scratch, kColumns, kTeam / kUnits, kTeam,
          [&](int column) { return Slot{slot, channel_at(column)}; }, first, count);
    }
  }

 private:
  JAXCONV_DEVICE static int lane() { return thread_index() % kWarpSize; }
  JAXCONV_DEVICE static int own_column() { return lane() % kUnits * kChannels; }
  JAXCONV_DEVICE static int nth_row(int r) { return r * kSharers + lane() / kUnits; }
  JAXCONV_DEVICE int channel_at(int n) const {
    return work_.has_column(column_ + n) ? work_.channel(column_ + n) : -1;
  }

  const TailParams& params_;
  const Work& work_;
  int column_;
  int own_line_ = -1;
  Runner runner_;
};

}  // namespace jaxconv::cuda
