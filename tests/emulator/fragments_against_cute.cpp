// Prints how many of fragments.h's cells agree with CuTe's layouts, and fails on any that does not.
#include <cstdio>
#include <cute/tensor.hpp>

#include <cute/atom/copy_atom.hpp>
#include <cute/atom/mma_atom.hpp>

#include "fragments.h"

namespace {

using namespace jaxconv::emulator;

int agreed = 0;
int disagreed = 0;

void compare(int ours, int theirs) { ++(ours == theirs ? agreed : disagreed); }

// CuTe maps (lane, value) to a column-major index into M x K, N x K and M x N.
template <class Instruction>
void check_mma(int packed) {
  using Traits = cute::MMA_Traits<Instruction>;
  const int m = cute::size<0>(typename Traits::Shape_MNK{});
  const int n = cute::size<1>(typename Traits::Shape_MNK{});
  const auto check = [](auto layout, auto index_of) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int value = 0; value < cute::size<1>(layout); ++value)
        compare(index_of(lane, value), layout(lane, value));
    }
  };
  check(typename Traits::ALayout{}, [&](int lane, int value) {
    const Cell cell = a_fragment(lane, value, packed);
    return cell.row + m * cell.column;
  });
  check(typename Traits::BLayout{}, [&](int lane, int value) {
    const Cell cell = b_fragment(lane, value, packed);
    return cell.column + n * cell.row;
  });
  check(typename Traits::CLayout{}, [&](int lane, int value) {
    const Cell cell = c_fragment(lane, value);
    return cell.row + m * cell.column;
  });
}

// CuTe maps (lane, bit) to the same numbering of bits, in the source and in the registers.
template <class Instruction>
void check_load(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Cell cell = loaded_fragment(lane, value, transposed);
      compare(typename Traits::SrcLayout{}(cell.row, 16 * cell.column),
              typename Traits::DstLayout{}(lane, 16 * value));
    }
  }
}

}  // namespace

int main() {
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  check_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1);
  check_mma<cute::SM80_8x8x4_F64F64F64F64_TN>(1);
  check_load<cute::SM75_U32x4_LDSM_N>(false);
  check_load<cute::SM75_U16x8_LDSM_T>(true);
  std::printf("%d agree, %d disagree\n", agreed, disagreed);
  return disagreed > 0;
}
