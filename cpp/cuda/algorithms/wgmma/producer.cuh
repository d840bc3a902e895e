// The one thread of a wgmma block that starts its copies.
#pragma once

#include <hopper.cuh>

#include "cuda/algorithms/wgmma/ring.cuh"
#include "cuda/algorithms/wgmma/window_bounds.h"
#include "cuda/kernels/gemm_work.cuh"

namespace jaxconv::cuda {

struct WgmmaParams {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap result;  // only if it `stores_boxes`
  bool stores_boxes;
  WindowBounds bounds;
  GemmParams gemm;
};

// TF32 cannot be transposed on its way to the tensor cores, so its fprop gets a transposed w.
JAXCONV_SHARED constexpr bool rows_of_b_along_depth(Pass pass, int64_t element_bytes) {
  return pass == Pass::kDgrad || element_bytes == 4;
}

template <class T, int kTile, Pass kPass>
class Producer {
 public:
  using Work = GemmWork<T, kTile, kPass>;

  JAXCONV_DEVICE Producer(const WgmmaParams& params, const Ring<kTile>& ring)
      : params_(params), geometry_(params.gemm.geometry), ring_(ring) {}

  JAXCONV_DEVICE void copy_tile(const Work& work) {
    if constexpr (kPass == Pass::kWgrad) {
      walk_positions(work);
    } else {
      walk_taps(work);
    }
  }

 private:
  static constexpr int kRows = kGemmTiles[kTile].rows;
  static constexpr int kColumns = kGemmTiles[kTile].columns;
  static constexpr int kDepth = kDepthBytes / sizeof(T);
  static constexpr int kPanelBytes = kPanel * kDepthBytes;

  struct Tap {
    int offset[kTunedRank];  // from the window's corner
    int channel;
  };

  // A step is one tap of all the tile's windows, and kDepth of its channels.
  JAXCONV_DEVICE void walk_taps(const Work& work) {
    const Phase& phase = work.phase();
    const Position corner = corner_of(work, work.row());
    const int sources = geometry_.sources.value;
    const int first_matrix = geometry_.filter_size == 0 ? 0 : work.replica() * geometry_.taps;
    const int first_source = work.group() * sources;
    const int first_target = work.group() * geometry_.targets.value + work.column();
    JAXCONV_NO_UNROLL
    for (int index = 0; index < phase.tap_count(); ++index) {
      int j[kTunedRank];
      Tap tap = nth_tap(phase, index, j);
      const int matrix = first_matrix + phase.filter_tap(j);
      JAXCONV_NO_UNROLL
      for (int source = 0; source < sources; source += kDepth, ++step_) {
        uint64_t* const barrier = ring_.start_filling(step_);
        tap.channel = first_source + source;
        copy_a(ring_.stage(step_), barrier, corner, tap);
        if constexpr (kPass == Pass::kDgrad) {
          copy_box(stage_of_b(), params_.b, barrier, tap.channel, work.column(), matrix);
        } else if constexpr (rows_of_b_along_depth(kPass, sizeof(T))) {
          copy_box(stage_of_b(), params_.b, barrier, source, first_target, matrix);
        } else {
          copy_panels_of_b(barrier, first_target, source, matrix);
        }
      }
    }
  }

  // A step is kDepth windows. Each panel of the tile's rows has its own tap and channels.
  JAXCONV_DEVICE void walk_positions(const Work& work) {
    Tap taps[kRows / kPanel];
    JAXCONV_UNROLL
    for (int panel = 0; panel < kRows / kPanel; ++panel) {
      int index = work.row() + panel * kPanel;
      const int source = params_.gemm.tap_rows.pop(index);
      int j[kTunedRank];
      taps[panel] = nth_tap(work.phase(), index, j);
      // Beyond the last tap there is nothing to read, and a channel outside the array reads
      // nothing.
      taps[panel].channel = index < geometry_.taps ? work.group() * geometry_.sources.value + source
                                                   : geometry_.source_channels;
    }
    const int first_target = work.group() * geometry_.targets.value + work.column();
    const int end = work.first_depth() + work.depth();
    JAXCONV_NO_UNROLL
    for (int position = work.first_depth(); position < end; position += kDepth, ++step_) {
      const Position corner = corner_of(work, position);
      uint64_t* const barrier = ring_.start_filling(step_);
      JAXCONV_UNROLL
      for (int panel = 0; panel < kRows / kPanel; ++panel)
        copy_a(ring_.stage(step_) + panel * kPanelBytes, barrier, corner, taps[panel]);
      copy_panels_of_b(barrier, first_target, position, work.replica());
    }
  }

  JAXCONV_DEVICE Position corner_of(const Work& work, int index) const {
    Position position = nth_position(geometry_, index);
    position.sample += work.replica() * geometry_.batch;
    JAXCONV_UNROLL
    for (int i = 0; i < kTunedRank; ++i)
      position.at[i] = position.at[i] * geometry_.axes[i].source_step + params_.bounds.corner[i];
    return position;
  }

  JAXCONV_DEVICE Tap nth_tap(const Phase& phase, int index, int (&j)[kTunedRank]) const {
    Tap tap{};
    JAXCONV_UNROLL
    for (int i = kTunedRank - 1; i >= 0; --i) {
      j[i] = phase.taps(i).pop(index);
      tap.offset[i] = phase.offset(i, j[i]) - params_.bounds.corner[i];
    }
    return tap;
  }

  JAXCONV_DEVICE void copy_a(void* to, uint64_t* barrier, const Position& corner,
                             const Tap& tap) const {
    copy_windows(to, params_.a, barrier, params_.bounds.rank, corner.sample, corner.at, tap.offset,
                 tap.channel);
  }

  JAXCONV_DEVICE uint8_t* stage_of_b() const { return ring_.stage(step_) + kRows * kDepthBytes; }

  JAXCONV_DEVICE void copy_panels_of_b(uint64_t* barrier, int column, int row, int matrix) const {
    JAXCONV_UNROLL
    for (int panel = 0; panel < kColumns / kPanel; ++panel) {
      copy_box(stage_of_b() + panel * kPanelBytes, params_.b, barrier, column + panel * kPanel, row,
               matrix);
    }
  }

  const WgmmaParams& params_;
  const Geometry& geometry_;
  const Ring<kTile>& ring_;
  unsigned step_ = 0;
};

}  // namespace jaxconv::cuda
