// The implicit GEMM on tensor cores.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/gemm.cuh"

namespace jaxconv::cuda {

// A quad is 16 results over this depth, in four registers: one fragment of A, or two of B. mma
// wants a fragment in neighbouring registers, so A's alternate between the halves of the results,
// and B's between the halves of the depth. Any other order costs a move per register.
template <class T>
constexpr int kQuadDepth = sizeof(T) == 2 ? 16 : 8;

template <class G>
class TensorCores {
 public:
  static constexpr bool kSupported = kHasAmpereInstructions;

  JAXCONV_DEVICE void multiply(typename G::A a, typename G::B b) {
    JAXCONV_UNROLL
    for (int k = 0; k < G::A::kDepth; k += kQuadDepth<T>) {
      Register right[kColumnQuads][4];
      JAXCONV_UNROLL
      for (int n = 0; n < kColumnQuads; ++n)
        load_quad<false>(right[n], b, G::warp_column(), 16 * n, k);
      JAXCONV_UNROLL
      for (int m = 0; m < kRowQuads; ++m) {
        Register left[4];
        load_quad<true>(left, a, G::warp_row(), 16 * m, k);
        JAXCONV_UNROLL
        for (int n = 0; n < 2 * kColumnQuads; ++n) {
          accumulate(sums_[m][n], left, right[n / 2][n % 2 * 2], right[n / 2][n % 2 * 2 + 1]);
        }
      }
    }
  }

  template <class Visit>
  JAXCONV_DEVICE void for_each_sum(const Visit& visit) const {
    const int row = G::warp_row() + lane() / 4;
    const int column = G::warp_column() + lane() % 4 * 2;
    JAXCONV_UNROLL
    for (int m = 0; m < kRowQuads; ++m) {
      JAXCONV_UNROLL
      for (int n = 0; n < 2 * kColumnQuads; ++n) {
        JAXCONV_UNROLL
        for (int i = 0; i < 4; ++i)
          visit(row + 16 * m + i / 2 * 8, column + 8 * n + i % 2, sums_[m][n][i]);
      }
    }
  }

 private:
  using T = typename G::T;
  using Register = std::conditional_t<sizeof(T) == 8, double, uint32_t>;

  static constexpr int kRowQuads = G::kWarpRows / 16;
  static constexpr int kColumnQuads = G::kWarpColumns / 16;
  static_assert(G::kWarpRows % 16 == 0 && G::kWarpColumns % 16 == 0);

  JAXCONV_DEVICE static int lane() { return thread_index() % kWarpSize; }

  // The quad is at `result` and `depth`, both constants, within the warp's part from `first`.
  template <bool kIsA, class Tile>
  JAXCONV_DEVICE static void load_quad(Register (&quad)[4], Tile tile, int first, int result,
                                       int depth) {
    const auto at = [&](int own, int result_shift, int depth_shift) {
      return tile.data +
             Tile::shifted(own, Tile::index_of(result + result_shift, depth + depth_shift));
    };
    const auto result_of = [](int i) { return (kIsA ? i % 2 : i / 2) * 8; };
    const auto depth_of = [](int i) { return (kIsA ? i / 2 : i % 2) * (kQuadDepth<T> / 2); };
    const int matrix = lane() / 8;
    if constexpr (sizeof(T) <= 4 && Tile::kRowsAlongDepth) {
      // ldmatrix moves pairs of 16-bit values, so it moves whole float32s too.
      const int own = Tile::index_of(first + result_of(matrix) + lane() % 8, depth_of(matrix));
      load_matrices<false>(quad, at(own, 0, 0));
    } else if constexpr (sizeof(T) == 2) {
      const int own = Tile::index_of(first + result_of(matrix), depth_of(matrix) + lane() % 8);
      load_matrices<true>(quad, at(own, 0, 0));
    } else {
      const int own = Tile::index_of(first + lane() / 4, lane() % 4);
      JAXCONV_UNROLL
      for (int i = 0; i < 4; ++i)
        quad[i] = load_shared<Register>(at(own, result_of(i), depth_of(i)));
    }
    if constexpr (std::is_same_v<T, float>) {
      JAXCONV_UNROLL
      for (Register& each : quad) each = round_to_tf32(each);
    }
  }

  JAXCONV_DEVICE static void accumulate(typename G::Acc (&c)[4], const Register (&a)[4],
                                        Register b0, Register b1) {
    if constexpr (sizeof(T) == 8) {
      JAXCONV_UNROLL
      for (int i = 0; i < 4; ++i) mma_8x8(c[i % 2 * 2], c[i % 2 * 2 + 1], a[i], i < 2 ? b0 : b1);
    } else {
      mma_16x8<T>(c, a, b0, b1);
    }
  }

  typename G::Acc sums_[kRowQuads][2 * kColumnQuads][4] = {};
};

}  // namespace jaxconv::cuda
