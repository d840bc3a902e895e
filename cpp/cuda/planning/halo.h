// The halo kernels copy a tile of positions to shared memory, with the border of pixels that its
// windows reach. So each pixel comes from global memory about once, however many taps read it.
//
// Under dilation, the positions fall into classes that read disjoint lattices of pixels. A tile
// keeps to one class and stores only its lattice, on which the taps are neighbours again.
#pragma once

#include "cuda/planning/geometry.h"

namespace jaxconv::cuda {

// What one block of a halo kernel takes.
struct HaloTile {
  int samples = 1;
  int positions[kTunedRank] = {1, 1, 1};
  int units = 1;  // of channels: quads for depthwise, and bundles for mma
  int threads = 0;

  int size() const { return samples * positions[0] * positions[1] * positions[2]; }
};

// What a window reads along one axis: every pitch-th pixel, up to `span` beyond its first.
struct Window {
  int span;
  int pitch;
};

// The positions of one axis, cut into tiles.
struct HaloAxis {
  HaloAxis() = default;
  HaloAxis(const Slide& axis, const Window& window, int tile);

  Divisor tile;     // its positions
  Divisor classes;  // a tile's positions are this far apart
  Divisor tiles;    // per class
  Divisor pitch;    // source pixels from one pixel of the halo to the next
  int stride;       // pixels of the halo from one position to the next
  int extent;       // pixels of the halo
};

struct Halo {
  Halo(const Geometry& geometry, const Window (&windows)[kTunedRank], const HaloTile& tile);

  HaloAxis axes[kTunedRank];
  int samples;  // per tile
  int size;     // positions per tile
  int tiles;    // per replica
};

// Pixels in shared memory, as [sample][depth][row][plane][pixel][element]. A row is dealt into as
// many planes as its stride, so that neighbouring positions read neighbouring pixels.
struct Staging {
  struct Pixel {
    int elements;
    int pitch;
    int access;    // elements per copy
    bool gathers;  // whether a copy loads its elements one by one, because they are not aligned
  };

  Staging(int samples, const int (&extents)[kTunedRank], int stride, const Pixel& pixel,
          int threads);

  // Lengthens the rows, so that pixels `rows` rows apart meet the banks as neighbours in a row do.
  void spread_rows(int rows, int64_t element_bytes);

  JAXCONV_SHARED int64_t size() const {
    return int64_t{samples} * extents[0] * extents[1] * row_pitch;
  }
  int64_t copies() const { return int64_t{samples} * extents[0] * extents[1] * row_copies.value; }

  JAXCONV_SHARED int row_offset(int sample, int depth, int row) const {
    return ((sample * extents[0] + depth) * extents[1] + row) * row_pitch;
  }
  JAXCONV_SHARED int pixel_offset(int pixel) const {
    const int plane = planes.pop(pixel);
    return plane * plane_pitch + pixel * this->pixel.pitch;
  }

  int samples;
  int extents[kTunedRank];
  Pixel pixel;
  Divisor planes;
  int plane_pitch;
  int row_pitch;
  int threads;
  Divisor pixel_copies;
  Divisor row_copies;
  bool is_one_row;
  int lanes;  // rows that the block copies at once, or pixels of its one row
};

// wgrad's block has `workers`, threads or warps, and its filter has `tasks`. If there are more
// tasks, several sets of blocks take them. If there are more workers, they share each task's
// positions.
struct Teams {
  Teams(int all_tasks, int workers);

  int all_tasks;
  Divisor tasks;  // per block
  Divisor sets;
  int sharers;
};

}  // namespace jaxconv::cuda
