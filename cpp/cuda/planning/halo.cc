#include "cuda/planning/halo.h"

#include <algorithm>
#include <numeric>

#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

HaloAxis::HaloAxis(const Slide& axis, const Window& window, int tile)
    : tile(tile), pitch(window.pitch) {
  const int common = std::gcd(axis.source_step, window.pitch);
  classes = Divisor(std::min(window.pitch / common, axis.positions.value));
  tiles = Divisor(ceil_div(ceil_div(axis.positions.value, classes.value), tile));
  stride = axis.source_step / common;
  extent = (tile - 1) * stride + window.span / window.pitch + 1;
}

Halo::Halo(const Geometry& geometry, const Window (&windows)[kTunedRank], const HaloTile& tile)
    : samples(tile.samples),
      size(tile.size()),
      tiles(static_cast<int>(ceil_div(geometry.batch, samples))) {
  for (int i = 0; i < kTunedRank; ++i) {
    axes[i] = HaloAxis(geometry.axes[i], windows[i], tile.positions[i]);
    tiles *= axes[i].classes.value * axes[i].tiles.value;
  }
}

Staging::Staging(int samples, const int (&extents)[kTunedRank], int stride, const Pixel& pixel,
                 int threads)
    : samples(samples),
      extents{extents[0], extents[1], extents[2]},
      pixel(pixel),
      planes(stride),
      plane_pitch(static_cast<int>(ceil_div(extents[kRowAxis], stride)) * pixel.pitch),
      row_pitch(stride * plane_pitch),
      threads(threads),
      pixel_copies(ceil_div(pixel.elements, pixel.access)),
      row_copies(int64_t{extents[kRowAxis]} * pixel_copies.value),
      is_one_row(samples * extents[0] * extents[1] == 1 && pixel_copies.value <= threads),
      lanes(std::max(threads / (is_one_row ? pixel_copies : row_copies).value, 1)) {}

void Staging::spread_rows(int rows, int64_t element_bytes) {
  const int64_t banks = kDepthBytes / element_bytes;
  for (int padding = 0; padding < banks && extents[1] > 1; padding += pixel.access) {
    if ((rows * (row_pitch + padding) - pixel.pitch) % banks != 0) continue;
    row_pitch += padding;
    return;
  }
}

Teams::Teams(int all_tasks, int workers)
    : all_tasks(all_tasks),
      tasks(ceil_div(all_tasks, ceil_div(all_tasks, workers))),
      sets(ceil_div(all_tasks, tasks.value)),
      sharers(workers / tasks.value) {}

}  // namespace jaxconv::cuda
