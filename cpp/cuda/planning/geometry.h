// A pass as the tuned kernels see it: a gather from a source, in 32-bit coordinates.
//
//   target[position * target_step + phase] =
//       sum over the taps of that phase of source[position * source_step + offset(tap)] * w[tap]
//
// dgrad has one phase per stride residue, so it never meets an inserted zero. fprop has one phase,
// and so has wgrad, which sums over the positions instead.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/problem.h"

namespace jaxconv::cuda {

inline constexpr int kMaxPhases = 32;  // per axis
inline constexpr int kRowAxis = kTunedRank - 1;

constexpr int narrow(int64_t value) { return static_cast<int>(value); }

// Divides numbers from 0 to 2^31 - 1 by multiplying.
struct Divisor {
  Divisor() = default;
  explicit Divisor(int64_t divisor);  // 0 divides as 1 does

  // Removes the fastest-varying coordinate from a flat index, and returns it.
  JAXCONV_SHARED int pop(int& index) const {
    const auto n = static_cast<uint32_t>(index);
    const auto high = static_cast<uint32_t>(uint64_t{n} * multiplier >> 32U);
    index = static_cast<int>((high + n) >> shift);
    return static_cast<int>(n) - index * value;
  }

  JAXCONV_SHARED int quotient(int index) const {
    pop(index);
    return index;
  }

  int value = 1;
  uint32_t multiplier = 0;
  uint32_t shift = 0;
};

// Those of one phase. Tap j is first + j * tap_step in w, and at offset + j * offset_step.
struct Taps {
  Divisor count;
  int first = 0;
  int offset = 0;
};

// The least and the greatest of some offsets.
struct Reach {
  int first;
  int last;
};

// One axis.
struct Slide {
  Reach reach() const;  // over all phases

  int source;
  int target;
  int kernel;
  int source_step;
  int target_step;
  int tap_step;
  int offset_step;
  Divisor positions;  // the last of them may lack some phases
  Divisor phases;
  Taps taps[kMaxPhases];
};

enum class TapOrder : uint8_t { kAsStored, kByOffset };

struct Geometry {
  Geometry(const Problem& problem, TapOrder order);

  // Makes `factor` neighbouring positions of a row the phases of one.
  void fold_row(int factor);

  Slide axes[kTunedRank];
  int batch;
  int positions;  // over the batch too
  int phases;
  int taps;
  Divisor sources;  // channels per group
  Divisor targets;
  int source_channels;
  int target_channels;
  int filter_columns;  // w's last extent

  // Elements of one replica.
  int64_t source_size;
  int64_t target_size;
  int64_t filter_size;  // zero if the replicas share it
};

// Why a problem has no Geometry; empty if it has one.
std::string_view geometry_refusal(const Problem& problem);

// The same arrays, with pixels of a row that every stride takes together seen as one pixel of more
// channels. A patch embedding of three channels then has wide accesses, and its dgrad wide columns.
Problem with_merged_pixels(Problem problem);

}  // namespace jaxconv::cuda
