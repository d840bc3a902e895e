#include "cpu/support/isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string>

namespace jaxconv::cpu {

// clang-format off
#define JAXCONV_DECLARE_TABLES \
  extern const KernelSet kKernels; \
  extern const StreamingSet kStreaming; \
  extern const ProgramKernels kProgram;
namespace avx512 { JAXCONV_DECLARE_TABLES }
namespace avx2 { JAXCONV_DECLARE_TABLES }
namespace neon { JAXCONV_DECLARE_TABLES }
namespace baseline { JAXCONV_DECLARE_TABLES }
namespace wide { JAXCONV_DECLARE_TABLES }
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
      {"avx512", &avx512::kKernels, &avx512::kStreaming, &avx512::kProgram, has_avx512(),
       __builtin_cpu_supports("avx512bf16") != 0, __builtin_cpu_supports("avx512vnni") != 0,
       __builtin_cpu_is("intel") ? 3 : 1, __builtin_cpu_is("amdfam19h") ? 2 : 1},
      {"avx2", &avx2::kKernels, &avx2::kStreaming, &avx2::kProgram, has_avx2(), false, true},
#elif defined(__aarch64__)
      {"neon", &neon::kKernels, &neon::kStreaming, &neon::kProgram, true},
#endif
      {"baseline", &baseline::kKernels, &baseline::kStreaming, &baseline::kProgram, true},
#ifdef JAXCONV_EMULATOR
      // AVX-512's vectors and tiles in baseline instructions, to test them on any CPU.
      {"wide", &wide::kKernels, &wide::kStreaming, &wide::kProgram, true, true, true},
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
