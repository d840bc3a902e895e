// The implicit GEMM in plain FMAs: exact float32, every type, and every card.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/gemm.cuh"

namespace jaxconv::cuda {

// A warp's lanes form 8 rows by 4 columns, and each holds a register tile of sums.
template <class G>
class FmaCores {
 public:
  static constexpr bool kSupported = true;

  JAXCONV_DEVICE void multiply(typename G::A a, typename G::B b) {
    JAXCONV_NO_UNROLL
    for (int k = 0; k < G::A::kDepth; k += kLoad) {
      Acc left[kOwnRows][kLoad];
      Acc right[kOwnColumns][kLoad];
      load_runs(left, a, k, own_row);
      load_runs(right, b, k, own_column);
      JAXCONV_UNROLL
      for (int i = 0; i < kLoad; ++i) {
        JAXCONV_UNROLL
        for (int m = 0; m < kOwnRows; ++m) {
          JAXCONV_UNROLL
          for (int n = 0; n < kOwnColumns; ++n) sums_[m][n] += left[m][i] * right[n][i];
        }
      }
    }
  }

  template <class Visit>
  JAXCONV_DEVICE void for_each_sum(const Visit& visit) const {
    JAXCONV_UNROLL
    for (int m = 0; m < kOwnRows; ++m) {
      JAXCONV_UNROLL
      for (int n = 0; n < kOwnColumns; ++n) visit(own_row(m), own_column(n), sums_[m][n]);
    }
  }

 private:
  using T = typename G::T;
  using Acc = typename G::Acc;
  static constexpr int kLoad = sizeof(T) == 8 ? 2 : 4;  // elements per load
  static constexpr int kOwnRows = G::kWarpRows / 8;
  static constexpr int kOwnColumns = G::kWarpColumns / 4;
  static_assert(kOwnRows % kLoad == 0 && kOwnColumns % kLoad == 0);

  // Lanes take turns by whole loads: single results if rows run along the depth, and else runs.
  template <class Tile, int kLanes>
  JAXCONV_DEVICE static int own(int lane, int n) {
    constexpr int kTurn = Tile::kRowsAlongDepth ? 1 : kLoad;
    return (n / kTurn * kLanes + lane) * kTurn + n % kTurn;
  }
  JAXCONV_DEVICE static int own_row(int m) {
    return G::warp_row() + own<typename G::A, 8>(thread_index() % 8, m);
  }
  JAXCONV_DEVICE static int own_column(int n) {
    return G::warp_column() + own<typename G::B, 4>(thread_index() / 8 % 4, n);
  }

  template <int kCount, class Tile, class Own>
  JAXCONV_DEVICE static void load_runs(Acc (&values)[kCount][kLoad], Tile tile, int depth,
                                       Own own_result) {
    JAXCONV_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const int first = Tile::kRowsAlongDepth ? n : n / kLoad * kLoad;
      const auto run = widened<T, kLoad>(load_shared<Stored<T, kLoad>>(
          tile.data + Tile::index_of(own_result(first), depth + n - first)));
      JAXCONV_UNROLL
      for (int i = 0; i < kLoad; ++i) {
        (Tile::kRowsAlongDepth ? values[n][i] : values[first + i][n - first]) = run.at[i];
      }
    }
  }

  Acc sums_[kOwnRows][kOwnColumns] = {};
};

}  // namespace jaxconv::cuda
