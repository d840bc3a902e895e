// The leaves that run a program's instructions on a strip, which is a few hundred values in L1.
// Each instruction set fills one table of them. As in kernels.h, only plain data crosses this
// header.
#pragma once

#include <cstdint>

#include "core/op.h"

namespace jaxconv::cpu {

// Kernels take this many values at a time, so strips are padded to a multiple of it.
inline constexpr int64_t kStripUnit = 64;

// Its values repeat after `period` of them, which is whole units. A constant's period is zero.
struct Strip {
  float* values;
  int64_t period;
};

struct Step {
  Strip operands[kMaxOperands];
  Strip result;  // it may be one of the operands. Only that of a sum repeats.
  int64_t immediate;
};

// Elements of an array that follow each other. A strip is a list of these, back to back.
struct Run {
  int64_t offset;
  int64_t length;
};

struct ProgramKernels {
  // What reduces pixels also reads its result, and stops at exactly `count`.
  void (*compute[kOpCount])(const Step&, int64_t count);
  void (*gather[kElementKinds])(const void* array, const Run* runs, int64_t count, float* strip);
  void (*scatter[kElementKinds])(void* array, const Run* runs, int64_t count, const float* strip);
  // Repeats each of the values `width` times, and may write a vector beyond.
  void (*spread)(const float* values, int64_t count, int64_t width, float* strip);
  // sums[r] = the sum of a * b over row r of the strip.
  void (*sum_rows)(const Step&, int64_t rows, int64_t width, float* sums);
};

}  // namespace jaxconv::cpu
