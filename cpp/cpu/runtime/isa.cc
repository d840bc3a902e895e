#include "cpu/runtime/isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string>

namespace jaxconv::cpu {

// clang-format off
namespace avx512 { extern const KernelSet kKernels; extern const StreamingSet kStreaming; }
namespace avx2 { extern const KernelSet kKernels; extern const StreamingSet kStreaming; }
namespace neon { extern const KernelSet kKernels; extern const StreamingSet kStreaming; }
namespace baseline { extern const KernelSet kKernels; extern const StreamingSet kStreaming; }
namespace wide { extern const KernelSet kKernels; extern const StreamingSet kStreaming; }
// clang-format on

namespace {

#ifdef __x86_64__
// Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

std::atomic<const Isa*>& selection() {
  static std::atomic<const Isa*> isa = &*std::ranges::find(built_isas(), true, &Isa::runs_here);
  return isa;
}

}  // namespace

std::span<const Isa> built_isas() {
  static const Isa isas[] = {
#ifdef __x86_64__
      {"avx512", &avx512::kKernels, &avx512::kStreaming, has_avx512(),
       __builtin_cpu_supports("avx512bf16") != 0, __builtin_cpu_supports("avx512vnni") != 0,
       __builtin_cpu_is("intel") ? 3 : 1, __builtin_cpu_is("amdfam19h") ? 2 : 1},
      {"avx2", &avx2::kKernels, &avx2::kStreaming, has_avx2(), false, true},
#elif defined(__aarch64__)
      {"neon", &neon::kKernels, &neon::kStreaming, true},
#endif
      {"baseline", &baseline::kKernels, &baseline::kStreaming, true},
#ifdef JAXCONV_EMULATOR
      // AVX-512's vectors and tiles in baseline instructions, to test them on any CPU.
      {"wide", &wide::kKernels, &wide::kStreaming, true, true, true},
#endif
  };
  return isas;
}

const Isa& current_isa() { return *selection().load(); }

const StreamingKernels& streaming_kernels(DType type) {
  const StreamingSet& set = *current_isa().streaming;
  if (type == DType::kFloat32) return set.float32;
  return type == DType::kBFloat16 ? set.bfloat16 : set.float16;
}

void use_isa(std::string_view name) {
  std::string usable;
  for (const Isa& isa : built_isas()) {
    if (!isa.runs_here) continue;
    if (isa.name == name) return selection().store(&isa);
    usable.append(usable.empty() ? "" : ", ").append(isa.name);
  }
  throw std::invalid_argument("JAXCONV_ISA must be an instruction set that this CPU runs (" +
                              usable + "), got '" + std::string(name) + "'");
}

}  // namespace jaxconv::cpu
