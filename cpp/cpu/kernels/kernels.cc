// Compiled once per instruction set, into the namespace JAXCONV_ISA.
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/combine.h"
#include "cpu/kernels/copy.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/magnitudes.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/sliding.h"
#include "cpu/kernels/transform.h"
#include "cpu/kernels/windows.h"

#if JAXCONV_VECTOR_BYTES == 64
#include "cpu/kernels/amx.h"
#endif

namespace jaxconv::cpu::JAXCONV_ISA {
namespace {

// Enters every tile that fits the registers, so that a ragged edge wastes no work.
template <class Acc, int kRows = 1, int kVectors = 1>
constexpr void enter_tiles(Kernels<Acc>& kernels) {
  const auto enter = [&]<Lanes... kKinds>() {
    ((kernels.multiply[static_cast<int>(kKinds)][kVectors][kRows] =
          multiply<Acc, kKinds, kRows, kVectors>),
     ...);
  };
  enter
      .template operator()<Lanes::kOutputs, Lanes::kGroups, Lanes::kReduction, Lanes::kPositions>();
  if constexpr (kPacksTerms<Acc>) enter.template operator()<Lanes::kPacked>();
  if constexpr (has_halved_tiles(kLanes<Acc>) && kVectors <= kMaxHalves) {
    auto& [plain, packed] = kernels.multiply_halved;
    if constexpr (std::is_floating_point_v<Acc>)
      plain[kVectors][kRows] = multiply_halved<Acc, Lanes::kOutputs, kRows, kVectors>;
    if constexpr (kPacksTerms<Acc>)
      packed[kVectors][kRows] = multiply_halved<Acc, Lanes::kPacked, kRows, kVectors>;
  }
  kernels.product[kVectors][kRows] = product<Acc, kRows, kVectors>;
  if constexpr (kRows < max_rows(JAXCONV_REGISTERS, kVectors)) {
    enter_tiles<Acc, kRows + 1, kVectors>(kernels);
  } else if constexpr (kVectors < kMaxVectors) {
    enter_tiles<Acc, 1, kVectors + 1>(kernels);
  }
}

template <class Acc, int kMatrix = 0, int kTile = 1, int kTaps = 1>
constexpr void enter_transforms(Kernels<Acc>& kernels) {
  kernels.transform[kMatrix][kTile][kTaps] =
      transform<Acc, Scheme{static_cast<Matrix>(kMatrix), kTile, kTaps}>;
  if constexpr (kTile + kTaps <= kMaxWinogradPoints) {
    enter_transforms<Acc, kMatrix, kTile, kTaps + 1>(kernels);
  } else if constexpr (kTile < kMaxWinogradTile) {
    enter_transforms<Acc, kMatrix, kTile + 1>(kernels);
  } else if constexpr (kMatrix + 1 < kMatrices) {
    enter_transforms<Acc, kMatrix + 1>(kernels);
  }
}

template <class T, int kType, class Acc, int kStride = 1, int kRows = kMinSlidingRows>
constexpr void enter_sliding(Kernels<Acc>& kernels) {
  kernels.sliding[kType][kStride - 1][kRows] = sliding<T, Acc, kStride, kRows>;
  if constexpr (std::is_floating_point_v<Acc>) {
    kernels.sliding_gradient[kType][kStride - 1][kRows] = sliding_gradient<T, Acc, kStride, kRows>;
  }
  if constexpr (kRows < kMaxRows) {
    enter_sliding<T, kType, Acc, kStride, kRows + 1>(kernels);
  } else if constexpr (kStride == 1) {
    enter_sliding<T, kType, Acc, 2>(kernels);
  }
}

template <class T, int kType, class Acc, int kTaps = 3, int kStride = 1>
constexpr void enter_two_lines(Kernels<Acc>& kernels) {
  if constexpr (has_two_line_tile(JAXCONV_REGISTERS, kStride, kTaps, std::is_same_v<T, FourRows>)) {
    static_assert(kMinTwoLineRows + 1 == kMaxRows);
    auto& by_rows = kernels.sliding_two_lines[kTaps / 2 - 1][kType][kStride - 1];
    by_rows[kMinTwoLineRows] = sliding_two_lines<T, Acc, kStride, kMinTwoLineRows, kTaps>;
    by_rows[kMaxRows] = sliding_two_lines<T, Acc, kStride, kMaxRows, kTaps>;
  }
  if constexpr (kTaps < kMaxSegmentTaps)
    enter_two_lines<T, kType, Acc, kTaps + 2 * (kStride - 1), kStride % 2 + 1>(kernels);
}

template <class T, int kType, class Acc, int kTerms = 0>
constexpr void enter_combinations(Kernels<Acc>& kernels) {
  kernels.combine[kType][kTerms] = combine<T, Acc, kTerms>;
  if constexpr (kTerms < kMaxCombined) enter_combinations<T, kType, Acc, kTerms + 1>(kernels);
}

template <class Acc>
consteval Kernels<Acc> kernels_for() noexcept {
  Kernels<Acc> kernels{};
  kernels.im2col = im2col<Acc>;
  kernels.col2im = col2im<Acc>;
  kernels.copy = copy<Acc>;
  kernels.apply_epilogue = apply_epilogue<Acc>;
  kernels.add = add<Acc>;
  enter_tiles(kernels);
  if constexpr (std::is_floating_point_v<Acc>) {
    enter_transforms(kernels);
    kernels.largest[0] = largest<Acc>;
    kernels.weigh = weigh<Acc>;
    kernels.find_shares = find_shares<Acc>;
    kernels.outweighs = outweighs<Acc>;
    enter_sliding<Acc, 0>(kernels);
    enter_combinations<Acc, 0>(kernels);
  } else {
    enter_sliding<int8_t, static_cast<int>(Bytes::kSigned)>(kernels);
    enter_sliding<uint8_t, static_cast<int>(Bytes::kUnsigned)>(kernels);
    if constexpr (kPacksTerms<Acc> && !kSplitsBytes) {
      enter_sliding<FourRows, static_cast<int>(Bytes::kFourRows)>(kernels);
      enter_two_lines<FourRows, static_cast<int>(Bytes::kFourRows)>(kernels);
      kernels.pack_rows = pack_rows;
    }
    if constexpr (kMultipliesHalves) kernels.pair_neighbours = pair_neighbours;
    kernels.flip_bits = flip_bits;
    kernels.sum_columns = sum_columns;
  }
  if constexpr (std::is_same_v<Acc, float>) {
    kernels.largest[1] = largest<BFloat16>;
    enter_sliding<BFloat16, 1>(kernels);
    enter_sliding<Float16, 2>(kernels);
    enter_two_lines<float, 0>(kernels);
    enter_two_lines<BFloat16, 1>(kernels);
    enter_combinations<BFloat16, 1>(kernels);
    enter_combinations<Float16, 2>(kernels);
  }
  if constexpr (kPacksTerms<Acc>) {
    kernels.push_terms = push_terms<Acc>;
    kernels.spread_runs = spread_runs<Acc>;
  }
  kernels.offsets_bytes = kOffsetsBytes;
  kernels.masks_lanes = kHasMasks;
#if JAXCONV_VECTOR_BYTES == 64
  if constexpr (kPacksTerms<Acc>) kernels.amx = amx::kernels_for<Acc>();
#endif
  return kernels;
}

}  // namespace

// constinit: no code of this instruction set may run while the library loads.
#ifdef JAXCONV_ONLY_INTEGERS
extern constinit const Kernels<int32_t> kIntegers = kernels_for<int32_t>();
#else
extern constinit const KernelSet kKernels{kVectorBytes, JAXCONV_REGISTERS, kernels_for<float>(),
                                          kernels_for<double>(), kernels_for<int32_t>()};
#endif

}  // namespace jaxconv::cpu::JAXCONV_ISA
