// The pixels of the tiles that a thread will transform next, for its products to fetch meanwhile.
//
// A transform does too little arithmetic to hide the wait for main memory, and a product has no
// other use for that time.
#pragma once

#include <algorithm>

#include "cpu/algorithms/winograd/tiles.h"

namespace jaxconv::cpu {

class UpcomingPixels {
 public:
  explicit UpcomingPixels(const Winograd& plan) : plan_(plan), row_(plan.tile_grid().back()) {}

  void clear() {
    spans_.clear();
    taken_ = bytes_ = 0;
  }

  template <class Acc>
  void add(const TileReader<Acc>& reader, Range tiles) {
    if (plan_.correlation.groups > 1) return;  // Most of each pixel belongs to other groups.
    const TileFinder& finder = reader.finder();
    const Operand& operand = reader.operand();
    const int64_t pixel_bytes = operand.channels * bytes_of(operand.type);
    for (int64_t tile = tiles.begin, count = 0; tile < tiles.end; tile += count) {
      count = std::min(tiles.end - tile, row_ - tile % row_);
      const int64_t further = (count - 1) * finder.tile_step();
      finder.for_each_line(tile, [&](int64_t /*point*/, int64_t pixel, int64_t length) {
        const Operand::Place place = operand.place_of(pixel);
        add(static_cast<const char*>(place.array) + place.pixel * pixel_bytes,
            (length * finder.pixel_step() + further) * pixel_bytes);
      });
    }
  }

  // Each span is cut into whole shares, so its last one may be short.
  void spread_over(int64_t products) {
    share_ = ceil_div(bytes_, std::max<int64_t>(products - std::ssize(spans_), products / 2 + 1));
  }

  bool is_done() const { return taken_ == std::ssize(spans_); }

  // What one product fetches.
  Ahead take() {
    if (is_done()) return {};
    Ahead& rest = spans_[taken_];
    const Ahead share{rest.start, std::min(share_, rest.bytes)};
    rest = {rest.start + share.bytes, rest.bytes - share.bytes};
    taken_ += rest.bytes == 0;
    return share;
  }

 private:
  // The lines of whole rows of tiles overlap or touch, and so become one span.
  void add(const char* start, int64_t bytes) {
    if (!spans_.empty()) {
      Ahead& last = spans_.back();
      if (const int64_t gap = start - last.start; gap >= 0 && gap <= last.bytes + bytes / 2) {
        const int64_t more = std::max<int64_t>(gap + bytes - last.bytes, 0);
        last.bytes += more;
        bytes_ += more;
        return;
      }
    }
    spans_.push_back({start, bytes});
    bytes_ += bytes;
  }

  const Winograd& plan_;
  int64_t row_;  // tiles along the last axis
  List<Ahead> spans_;
  int64_t taken_ = 0;
  int64_t bytes_ = 0;
  int64_t share_ = 0;
};

}  // namespace jaxconv::cpu
