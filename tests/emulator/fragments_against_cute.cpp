// Prints how many of our fragments, addresses and descriptors agree with CuTe's, and fails on any
// that does not.
#include <cstdio>
#include <cute/tensor.hpp>

#include <cute/atom/copy_atom.hpp>
#include <cute/atom/mma_atom.hpp>

#include "cuda/algorithms/wgmma/hopper_tile.cuh"
#include "descriptor.h"
#include "fragments.h"

namespace {

using namespace jaxconv::emulator;

int agreed = 0;
int disagreed = 0;

void compare(uint64_t ours, uint64_t theirs) { ++(ours == theirs ? agreed : disagreed); }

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

template <int kColumns>
void check_warpgroup_sums() {
  for (int thread = 0; thread < 128; ++thread) {
    for (int value = 0; value < kColumns / 2; ++value) {
      const Cell cell = warpgroup_fragment(thread, value);
      compare(cell.row + 64 * cell.column, cute::GMMA::CLayout_64xN<kColumns>{}(thread, value));
    }
  }
}

// Where the kernel puts each element, its descriptors, and where the emulator then looks.
template <int kExtent, bool kAlongDepth>
void check_operand() {
  using namespace cute;
  using Tile = jaxconv::cuda::HopperTile<kExtent, kAlongDepth>;
  constexpr auto kMajor = kAlongDepth ? GMMA::Major::K : GMMA::Major::MN;
  alignas(1024) static bfloat16_t memory[Tile::kSize];
  const auto layout = tile_to_shape(GMMA::Layout_SW128_Atom<bfloat16_t, kMajor>{},
                                    Shape<Int<kExtent>, _64>{}, Step<_2, _1>{});
  const auto tensor = make_tensor(make_smem_ptr(memory), layout);
  for (int step = 0; step < 4; ++step) {
    // On the host CuTe knows no shared addresses, so the start comes from its first element.
    const auto part = local_tile(tensor, Shape<Int<kExtent>, _16>{}, make_coord(0, step));
    GmmaDescriptor theirs = GMMA::make_gmma_desc<kMajor>(part);
    theirs.bitfield.start_address_ = (&part(0, 0) - memory) / 8;
    GmmaDescriptor ours;
    ours.desc_ = Tile::descriptor(0, 0, 16 * step);
    // With one panel there is no next one, and CuTe writes zero.
    if (!kAlongDepth && kExtent == 64) ours.bitfield.leading_byte_offset_ = 0;
    compare(ours, theirs);

    const Descriptor emulated(theirs, !kAlongDepth);
    compare(emulated.is_modelled(), true);
    for (int result = 0; result < kExtent; ++result) {
      for (int k = 0; k < 16; ++k) {
        const int depth = 16 * step + k;
        const auto index = &tensor(result, depth) - memory;
        compare(kAlongDepth ? Tile::index(result, depth) : Tile::index(depth, result), index);
        compare(emulated.address(result, k), 2 * index);
        compare(Descriptor(Tile::descriptor(0, result / 64 * 64, 16 * step), !kAlongDepth)
                    .address(result % 64, k),
                2 * index);
      }
    }
  }
}

template <int kExtent>
void check_wgmma() {
  check_warpgroup_sums<kExtent>();
  check_operand<kExtent, true>();
  check_operand<kExtent, false>();
}

}  // namespace

int main() {
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  check_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1);
  check_mma<cute::SM80_8x8x4_F64F64F64F64_TN>(1);
  check_load<cute::SM75_U32x4_LDSM_N>(false);
  check_load<cute::SM75_U16x8_LDSM_T>(true);
  check_wgmma<64>();
  check_wgmma<128>();
  check_wgmma<256>();
  std::printf("%d agree, %d disagree\n", agreed, disagreed);
  return disagreed > 0;
}
