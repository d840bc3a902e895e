// The vectorised leaves of the CPU back end. Each instruction set fills one table of them.
//
// Only plain data crosses this header: an inline function used on both sides could be linked in
// its AVX-512 form and run on a CPU without it.
#pragma once

#include <cstdint>

#include "problem.h"

namespace jaxconv::cpu {

// What the lanes of a vector hold.
enum class Lanes : uint8_t {
  kOutputs,    // result channels of one group, all fed by one broadcast value
  kGroups,     // result channels of many groups, each fed by its own value
  kReduction,  // terms of one sum, added across lanes at the end
};

inline constexpr int kLaneKinds = 3;
inline constexpr int kMaxRows = 8;  // each takes a general register
inline constexpr int kMaxVectors = 4;
inline constexpr int kMaxVectorBytes = 64;

// The sums, one row of b and one value of a all stay in registers.
static constexpr int max_rows(int registers, int vectors) {
  const int rows = (registers - vectors - 1) / vectors;
  return rows < kMaxRows ? rows : kMaxRows;
}

// sums[m][n] = sum over s < depth of A(a + rows[m] + steps[s], n) * b[s][n]
//
// b[s][n] is vector n at b + s * b_pitch. A(p, n) is *p broadcast, vector n at p, or the vector at
// p, in the order of Lanes. sums[m][n] is a vector too, or for kReduction the sum of its lanes.
template <class Acc>
struct Tile {
  const Acc* a;
  const int64_t* rows;
  const int64_t* steps;
  int64_t depth;
  const Acc* b;
  int64_t b_pitch;
  Acc* sums;
  bool resume;  // add what `sums` holds

  // If set, row m goes to result + result_rows[m], with the bias and ReLU, instead of to `sums`.
  Acc* result;
  const int64_t* result_rows;
  const Acc* bias;
  bool relu;
};

// target[r * target_pitch + c] = source[first + r * row_pitch + column(c)], widened, where
// column(c) is picks[c] or else c * column_pitch. Columns from `columns` to `padded_columns` become
// zero.
template <class Acc>
struct Copy {
  const void* source;
  DType type;
  int64_t first;
  int64_t row_pitch;
  int64_t column_pitch;
  const int64_t* picks;
  Acc* target;
  int64_t target_pitch;
  int64_t rows;
  int64_t columns;
  int64_t padded_columns;
};

// result[first + result_rows[r] + c] = epilogue(sums[r * sums_pitch + c]), with bias[c] as the
// bias. `sums` and `bias` must be readable up to a vector past their ends.
template <class Acc>
struct Finish {
  const Epilogue* epilogue;
  const Acc* sums;
  int64_t sums_pitch;
  const Acc* bias;
  int64_t first;
  const int64_t* result_rows;
  int64_t rows;
  int64_t columns;
};

template <class Acc>
struct Kernels {
  void (*multiply[kLaneKinds][kMaxVectors + 1][kMaxRows + 1])(const Tile<Acc>&);
  void (*copy)(const Copy<Acc>&);
  void (*finish)(const Finish<Acc>&);
  void (*add)(const Acc* terms, Acc* sums, int64_t count);  // whole vectors
};

struct KernelSet {
  int vector_bytes;
  int registers;
  Kernels<float> float32;
  Kernels<double> float64;
  Kernels<int32_t> int32;
};

}  // namespace jaxconv::cpu
