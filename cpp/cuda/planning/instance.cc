#include "cuda/planning/instance.h"

#include <stdexcept>
#include <utility>

#include "cuda/algorithms/depthwise/patch_layout.h"
#include "cuda/algorithms/mma/bundles.h"
#include "cuda/planning/tail_plan.h"

namespace jaxconv::cuda {
namespace {

std::string unrolled(const PatchAxis& axis) {
  using std::to_string;
  return specialised("UnrolledAxis",
                     {to_string(axis.taps), to_string(axis.dilation), to_string(axis.up),
                      to_string(axis.down), to_string(axis.residue), to_string(axis.size)});
}

}  // namespace

std::string specialised(std::string name, std::initializer_list<std::string> arguments) {
  const char* separator = "<";
  for (const std::string& each : arguments)
    name.append(std::exchange(separator, ", ")).append(each);
  return name + ">";
}

std::string name_of(DType type) {
  constexpr const char* kNames[] = {"float", "double", "BFloat16", "Float16", "int8_t", "int32_t"};
  return kNames[static_cast<int>(type)];
}

Instance instance_of(const Problem& problem, const Plan& plan) {
  using std::to_string;
  const std::string type = name_of(problem.type);
  const std::string pass = problem.pass == Pass::kFprop ? "Pass::kFprop" : "Pass::kDgrad";
  const std::string shape = to_string(plan.shape);
  const auto gemm = [&](const char* arithmetic) {
    const int aligned = aligned_channels(problem.result_channels() / problem.groups, 8);
    return specialised("TailedGemm", {arithmetic, type, shape, pass, to_string(aligned)});
  };
  switch (plan.kernel) {
    case Kernel::kImplicitGemm: return {"implicit_gemm/fma_cores.cuh", gemm("FmaCores")};
    case Kernel::kMma: return {"mma/tensor_cores.cuh", gemm("TensorCores")};
    case Kernel::kWgmma: return {"wgmma/wgmma.cuh", specialised("Wgmma", {type, shape, pass})};
    case Kernel::kMmaHalo:
      return {"mma/halo.cuh",
              specialised("MmaHalo", {type, to_string(Bundles(problem).fragments)})};
    case Kernel::kDepthwiseStrips:
      return {"depthwise/strips_sum.cuh", specialised("TailedStrips", {type, shape})};
    case Kernel::kDepthwiseHalo:
      return {"depthwise/halo.cuh", specialised("DepthwiseHalo", {type})};
    case Kernel::kDepthwisePatches: {
      const PatchLayout layout(problem);
      return {"depthwise/patches.cuh",
              specialised("Patches", {type, to_string(layout.width), unrolled(layout.axes[0]),
                                      unrolled(layout.axes[1])})};
    }
    case Kernel::kMaxPoolGradient: return {"pooling/max_pool.cuh", specialised("Unpool", {type})};
    case Kernel::kProgram: return {"program/program.cuh", specialised("LoneTail", {shape})};
    default: throw std::invalid_argument("this kernel runs no tail");
  }
}

}  // namespace jaxconv::cuda
