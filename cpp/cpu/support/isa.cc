#include "cpu/support/isa.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#if defined(__x86_64__) && defined(__linux__)
#define JAXCONV_MAY_HAVE_AMX
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jaxconv::cpu {

// clang-format off
#define JAXCONV_DECLARE_TABLES \
  extern const KernelSet kKernels; \
  extern const StreamingSet kStreaming; \
  extern const ProgramKernels kProgram;
namespace avx512 { JAXCONV_DECLARE_TABLES }
namespace avx2 { JAXCONV_DECLARE_TABLES }
namespace avx_vnni { extern const Kernels<int32_t> kIntegers; }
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

// Older compilers cannot ask about it either.
bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // NOLINT(readability-isolate-declaration)
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax >> 4U & 1U) != 0;
}

Isa avx2_isa(std::string_view name, bool has_vnni) {
  static const KernelSet with_vnni = [] {
    KernelSet kernels = avx2::kKernels;
    kernels.int32 = avx_vnni::kIntegers;
    return kernels;
  }();
  return {.name = name,
          .kernels = has_vnni ? &with_vnni : &avx2::kKernels,
          .streaming = &avx2::kStreaming,
          .program = &avx2::kProgram,
          .runs_here = has_avx2(),
          .has_quads = true,
          .splits_bytes = !has_vnni};
}
#endif

#ifdef __aarch64__
Isa this_neon() {
  Isa isa{"neon", &neon::kKernels, &neon::kStreaming, &neon::kProgram, true};
#ifdef __APPLE__
  const auto has = [](const char* feature) {
    int found = 0;
    size_t size = sizeof found;
    return sysctlbyname(feature, &found, &size, nullptr, 0) == 0 && found != 0;
  };
  isa.has_pairs = has("hw.optional.arm.FEAT_BF16");
  isa.has_quads = has("hw.optional.arm.FEAT_DotProd");
  isa.pair_cost = 4;  // Their rate has not been measured there, so only autotune picks them.
#elif defined(__linux__)
  // Older C libraries lack the names of these two bits.
  constexpr uint64_t kBFloat16 = 1U << 14U;
  constexpr uint64_t kDotProducts = 1U << 20U;
  isa.has_pairs = (getauxval(AT_HWCAP2) & kBFloat16) != 0;
  isa.has_quads = (getauxval(AT_HWCAP) & kDotProducts) != 0;
#endif
  return isa;
}
#endif

#ifdef JAXCONV_MAY_HAVE_AMX
// Of arch_prctl, whose headers name them only from Linux 5.16 on.
constexpr int kListFeatures = 0x1021;
constexpr int kRequestFeature = 0x1023;
constexpr unsigned kAmxFeature = 18;

bool has_amx() {
  constexpr unsigned kBFloat16TilesAndInt8 = 1U << 22U | 1U << 24U | 1U << 25U;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // NOLINT(readability-isolate-declaration)
  uint64_t features = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBFloat16TilesAndInt8) == kBFloat16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kListFeatures, &features) == 0 &&
         (features >> kAmxFeature & 1U) != 0;
}

// Not before it is needed, since the grant makes every signal's stack frame 8 KiB larger.
bool is_amx_granted() {
  static const bool granted = syscall(SYS_arch_prctl, kRequestFeature, kAmxFeature) == 0;
  return granted;
}
#elif defined(__x86_64__)
bool has_amx() { return false; }
bool is_amx_granted() { return false; }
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
       __builtin_cpu_is("intel") ? 3 : 1, __builtin_cpu_is("amdfam19h") ? 2 : 1, has_amx(),
       is_amx_granted, &avx2::kKernels},
      avx2_isa("avx2", has_avx_vnni()),
      avx2_isa("avx2_without_vnni", false),
#elif defined(__aarch64__)
      this_neon(),
#endif
      {"baseline", &baseline::kKernels, &baseline::kStreaming, &baseline::kProgram, true},
#ifdef JAXCONV_EMULATOR
      // AVX-512's vectors and tiles, and AMX, in baseline instructions, to test them on any CPU.
      {"wide", &wide::kKernels, &wide::kStreaming, &wide::kProgram, true, true, true, 1, 1, true,
       // NOLINTNEXTLINE(concurrency-mt-unsafe): only tests come here
       [] { return std::getenv("JAXCONV_TEST_REFUSE_AMX") == nullptr; }},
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
