// What Hopper's copy engine reads, after the PTX manual. Only copies of 128-byte rows are modelled.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace jaxconv::emulator {

inline constexpr int kRowBytes = 128;

using Coordinates = std::array<int64_t, 5>;  // the fastest-varying first

struct TensorMap {
  const uint8_t* data;
  int rank;
  int element_bytes;
  int rows;  // per copy
  bool has_windows;
  Coordinates extents;
  Coordinates pitches;  // in bytes
  // Of windows: where the first and the last of them start along each axis, and their stride.
  Coordinates first;
  Coordinates last;
  Coordinates steps;
};

struct Rows {
  const char* fault = nullptr;
  std::vector<uint8_t> bytes = {};  // not swizzled yet
};

Rows read_box(const TensorMap& map, Coordinates start);
Rows read_windows(const TensorMap& map, int rank, Coordinates start, const Coordinates& offsets);

}  // namespace jaxconv::emulator
