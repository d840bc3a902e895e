// What the implicit GEMM needs to run its tiles on AMX.
//
// AMX loads 16 rows at one pitch, while a region's positions leave a gap after each of its rows. So
// a strip starts at a position and runs on through such gaps, and the sums of the gaps are dropped.
#pragma once

#include <span>

#include "cpu/kernels/kernels.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

// The first tile of these rising offsets. It may read up to 15 pitches past the last of them.
inline Strips first_strips(std::span<const int64_t> offsets, int64_t pitch) {
  Strips strips{.count = 1, .starts = {offsets.front()}, .pitch = pitch, .rows = 0, .slots = {}};
  for (const int64_t offset : offsets) {
    int64_t distance = offset - strips.starts[strips.count - 1];
    if (distance % pitch != 0 || distance >= kAmxSide * pitch) {
      if (strips.count == kAmxStrips) break;
      strips.starts[strips.count++] = offset;
      distance = 0;
    }
    strips.slots[strips.rows++] =
        static_cast<uint8_t>((strips.count - 1) * int64_t{kAmxSide} + distance / pitch);
  }
  return strips;
}

// Holds the calling thread's AMX registers. Until they are released, each switch of threads saves
// them.
template <class Acc>
class AmxUnit {
 public:
  explicit AmxUnit(const Kernels<Acc>& kernels) : kernels_(kernels.amx) { kernels_.configure(); }
  ~AmxUnit() { kernels_.release(); }
  AmxUnit(const AmxUnit&) = delete;
  AmxUnit& operator=(const AmxUnit&) = delete;

  void multiply(const Tile<Acc>& tile, const Strips& strips, int vectors) const {
    kernels_.multiply[strips.count - 1][vectors - 1](tile, strips);
  }

 private:
  const AmxKernels<Acc>& kernels_;
};

}  // namespace jaxconv::cpu
