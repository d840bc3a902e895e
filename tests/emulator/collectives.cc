#include "collectives.h"

#include <cstring>

#include "fragments.h"
#include "shared_memory.h"
#include "tensor_core.h"

namespace jaxconv::emulator {
namespace {

template <class Operands>
Operands& of(void* const* lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

template <class Acc, int kRows, int kDepth>
void multiply(void* const* lanes) {
  constexpr int kColumns = 8;
  constexpr int kPacked = kDepth == 16 ? 2 : 1;
  Acc a[kRows][kDepth];
  Acc b[kDepth][kColumns];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& own = of<Multiplication<Acc>>(lanes, lane);
    for (int value = 0; value < kRows * kDepth / kWarpSize; ++value) {
      const Cell cell = a_fragment(lane, value, kPacked);
      a[cell.row][cell.column] = own.a[value];
    }
    for (int value = 0; value < kDepth * kColumns / kWarpSize; ++value) {
      const Cell cell = b_fragment(lane, value, kPacked);
      b[cell.row][cell.column] = own.b[value];
    }
  }
  double product[kRows][kColumns] = {};
  for (int m = 0; m < kRows; ++m) {
    for (int k = 0; k < kDepth; ++k) {
      for (int n = 0; n < kColumns; ++n) product[m][n] += double{a[m][k]} * b[k][n];
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int value = 0; value < kRows * kColumns / kWarpSize; ++value) {
      const Cell cell = c_fragment(lane, value);
      Acc& sum = of<Multiplication<Acc>>(lanes, lane).c[value];
      sum = accumulated(sum, product[cell.row][cell.column]);
    }
  }
}

}  // namespace

void shuffle(void* const* lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    auto& own = of<Shuffle>(lanes, lane);
    own.result = of<Shuffle>(lanes, lane ^ own.mask).own;
  }
}

void load_matrices(void* const* lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& own = of<MatrixLoad>(lanes, lane);
    uint16_t values[8];
    for (int value = 0; value < 8; ++value) {
      const Cell cell = loaded_fragment(lane, value, own.transposed);
      const auto* row = static_cast<const char*>(of<MatrixLoad>(lanes, cell.row).row);
      std::memcpy(&values[value], row + cell.column * sizeof(uint16_t), sizeof(uint16_t));
    }
    std::memcpy(own.registers, values, sizeof values);
  }
}

void store_matrices(void* const* lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    uint16_t values[8];
    std::memcpy(values, of<MatrixStore>(lanes, lane).registers, sizeof values);
    for (int value = 0; value < 8; ++value) {
      const Cell cell = loaded_fragment(lane, value, false);
      auto* row = static_cast<char*>(of<MatrixStore>(lanes, cell.row).row);
      std::memcpy(row + cell.column * sizeof(uint16_t), &values[value], sizeof(uint16_t));
    }
  }
}

void multiply_16x8x16(void* const* lanes) { multiply<float, 16, 16>(lanes); }
void multiply_16x8x8(void* const* lanes) { multiply<float, 16, 8>(lanes); }
void multiply_8x8x4(void* const* lanes) { multiply<double, 8, 4>(lanes); }

}  // namespace jaxconv::emulator
