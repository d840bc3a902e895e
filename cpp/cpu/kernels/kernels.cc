// Compiled once per instruction set, into the namespace JAXCONV_ISA.
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/copy.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/multiply.h"

namespace jaxconv::cpu::JAXCONV_ISA {
namespace {

// Enters every tile that fits the registers, so that a ragged edge wastes no work.
template <class Acc, Lanes kKind, int kRows = 1, int kVectors = 1>
constexpr void enter_tiles(Kernels<Acc>& kernels) {
  kernels.multiply[static_cast<int>(kKind)][kVectors][kRows] =
      multiply<Acc, kKind, kRows, kVectors>;
  if constexpr (kRows < max_rows(JAXCONV_REGISTERS, kVectors)) {
    enter_tiles<Acc, kKind, kRows + 1, kVectors>(kernels);
  } else if constexpr (kVectors < kMaxVectors) {
    enter_tiles<Acc, kKind, 1, kVectors + 1>(kernels);
  }
}

template <class Acc>
consteval Kernels<Acc> kernels_for() noexcept {
  Kernels<Acc> kernels{.multiply = {}, .copy = copy<Acc>, .finish = finish<Acc>, .add = add<Acc>};
  enter_tiles<Acc, Lanes::kOutputs>(kernels);
  enter_tiles<Acc, Lanes::kGroups>(kernels);
  enter_tiles<Acc, Lanes::kReduction>(kernels);
  return kernels;
}

}  // namespace

// constinit: no code of this instruction set may run while the library loads.
extern constinit const KernelSet kKernels{kVectorBytes, JAXCONV_REGISTERS, kernels_for<float>(),
                                          kernels_for<double>(), kernels_for<int32_t>()};

}  // namespace jaxconv::cpu::JAXCONV_ISA
