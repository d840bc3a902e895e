// One tile of the implicit GEMM of any pass: its operands, and where its sums go.
//
//            rows             columns           depth
//   fprop    positions        output channels   taps * input channels
//   dgrad    positions        input channels    taps of the phase * output channels
//   wgrad    taps * inputs    output channels   positions of the split
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/operands.cuh"

namespace jaxconv::cuda {

struct GemmParams {
  const void* a;
  const void* b;
  Results results;
  Geometry geometry;
  Divisor tap_rows;
  int a_access;
  int b_access;
  int split_depth;
  int first_split;
  int tiles;
  // Tiles, the fastest-varying first: neighbours read the same pixels, and find them in L2.
  Divisor column_tiles;
  Divisor groups;
  Divisor phases;
  Divisor row_tiles;
  Divisor replicas;
};

// The sums that a thread stores at once. wgrad's are mostly partial, and so as wide as they come.
template <class T, Pass kPass>
inline constexpr int kResultPack =
    kAccessBytes / (sizeof(T) == 1 || kPass == Pass::kWgrad ? sizeof(Accumulator<T>) : sizeof(T));

template <class T, int kTile, Pass kPass>
class GemmWork {
 public:
  // Each initialiser takes its coordinate off `tile`.
  JAXCONV_DEVICE GemmWork(const GemmParams& params, int tile)
      : params_(params),
        geometry_(params.geometry),
        column_(params.column_tiles.pop(tile) * kColumns),
        group_(params.groups.pop(tile)),
        phase_(pop_phase(params, tile)),
        row_(params.row_tiles.pop(tile) * kRows),
        replica_(params.replicas.pop(tile)),
        split_(tile) {}

  JAXCONV_DEVICE const Phase& phase() const { return phase_; }
  JAXCONV_DEVICE int group() const { return group_; }
  JAXCONV_DEVICE int replica() const { return static_cast<int>(replica_); }
  JAXCONV_DEVICE int row() const { return row_; }
  JAXCONV_DEVICE int column() const { return column_; }

  // Of a tail's sums.
  JAXCONV_DEVICE int slot() const { return row_ / kRows * geometry_.phases + phase_.index(); }

  JAXCONV_DEVICE int first_depth() const {
    const int64_t skipped =
        kPass == Pass::kWgrad ? int64_t{params_.first_split + split_} * params_.split_depth : 0;
    return skipped < whole_depth() ? static_cast<int>(skipped) : whole_depth();
  }

  JAXCONV_DEVICE int depth() const {
    const int left = whole_depth() - first_depth();
    return left < params_.split_depth ? left : params_.split_depth;
  }

  JAXCONV_DEVICE Windows<T> a() const {
    const T* source = static_cast<const T*>(params_.a) + replica_ * geometry_.source_size;
    return {source + group_ * geometry_.sources.value, params_.a_access, geometry_.source_channels,
            geometry_, phase_};
  }

  JAXCONV_DEVICE auto b() const {
    const T* b = static_cast<const T*>(params_.b) +
                 replica_ * (kPass == Pass::kWgrad ? geometry_.target_size : geometry_.filter_size);
    if constexpr (kPass == Pass::kDgrad) {
      return TransposedFilter<T>{b + group_ * geometry_.sources.value, params_.b_access,
                                 geometry_.filter_columns, geometry_, phase_};
    } else {
      return Matrix<T>{b + group_ * targets(), params_.b_access, geometry_.filter_columns,
                       whole_depth(), targets()};
    }
  }

  // m and n count the rows and columns of the tile.

  JAXCONV_DEVICE bool has_column(int n) const { return column_ + n < targets(); }

  JAXCONV_DEVICE int channel(int n) const { return group_ * targets() + column_ + n; }

  // The pixel, or the row of w, that holds a row's sums; negative if there is none.
  JAXCONV_DEVICE int result_line(int m) const {
    int row = row_ + m;
    if constexpr (kPass == Pass::kWgrad) {
      const int source = params_.tap_rows.pop(row);
      const int sources = geometry_.sources.value;
      return row < geometry_.taps && source < sources ? row * sources + source : -1;
    } else if constexpr (kPass == Pass::kDgrad) {
      return phase_.target_pixel(nth_position(geometry_, row));
    } else {
      return row < geometry_.positions ? row : -1;
    }
  }

  JAXCONV_DEVICE int64_t result_index(int line, int n) const {
    const int64_t first =
        kPass == Pass::kWgrad
            ? (int64_t{split_} * params_.replicas.value + replica_) * geometry_.filter_size
            : replica_ * geometry_.target_size;
    return line < 0 ? -1 : first + channel(n) + int64_t{line} * geometry_.target_channels;
  }

  JAXCONV_DEVICE const Results& results() const { return params_.results; }

  template <int kPack>
  JAXCONV_DEVICE auto finisher(int n) const {
    return Finisher<T, kPack, kPass != Pass::kWgrad>(params_.results, replica_, channel(n));
  }

 private:
  static constexpr int kRows = kGemmTiles[kTile].rows;
  static constexpr int kColumns = kGemmTiles[kTile].columns;

  // Phases differ in their taps. They rotate from row to row, so that a persistent block gets all.
  JAXCONV_DEVICE static Phase pop_phase(const GemmParams& params, int& tile) {
    if constexpr (kPass == Pass::kDgrad) {
      int rotated = params.phases.pop(tile);
      rotated += tile;
      return Phase(params.geometry, params.phases.pop(rotated));
    } else {
      return Phase(params.geometry);
    }
  }

  JAXCONV_DEVICE int targets() const { return geometry_.targets.value; }
  JAXCONV_DEVICE int whole_depth() const {
    return kPass == Pass::kWgrad ? geometry_.positions
                                 : phase_.tap_count() * params_.tap_rows.value;
  }

  const GemmParams& params_;
  const Geometry& geometry_;
  int column_;
  int group_;
  Phase phase_;
  int row_;
  int64_t replica_;
  int split_;
};

}  // namespace jaxconv::cuda
