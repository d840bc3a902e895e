// The instructions of a whole warp, each as what a lane brings and a function of all the lanes.
#pragma once

#include <cstdint>

namespace jaxconv::emulator {

struct Shuffle {
  uint64_t own;
  int mask;
  uint64_t result;
};
void shuffle(void* const* lanes);

struct MatrixLoad {
  const void* row;
  bool transposed;
  uint32_t* registers;
};
void load_matrices(void* const* lanes);

struct MatrixStore {
  void* row;
  const uint32_t* registers;
};
void store_matrices(void* const* lanes);

// The fragments come as values of the accumulator's type.
template <class Acc>
struct Multiplication {
  Acc a[8];
  Acc b[4];
  Acc c[4];
};
void multiply_16x8x16(void* const* lanes);
void multiply_16x8x8(void* const* lanes);
void multiply_8x8x4(void* const* lanes);

}  // namespace jaxconv::emulator
