#include "machine.h"

#include <atomic>
#include <stdexcept>
#include <string>

#include "block.h"
#include "cuda_runtime.h"

namespace jaxconv::emulator {
namespace {

struct Architecture {
  std::string_view name;
  int multiprocessors;
};

constexpr Architecture kArchitectures[] = {{"sm_80", 108}, {"sm_90", 132}};

// More needs cudaFuncSetAttribute, on every architecture.
constexpr size_t kMaxSharedBytes = size_t{48} << 10;

std::atomic<const Architecture*> architecture = &kArchitectures[0];
std::atomic<bool> reversed = false;
std::atomic<bool> failing = false;
std::atomic<int64_t> launches = 0;
thread_local const char* last_cause = "";

cudaError_t fail(cudaError_t error, const char* cause) {
  last_cause = cause;
  return error;
}

const char* broken_limit(const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.x < 1 || grid.x > INT32_MAX) return "a grid has 1 to 2^31 - 1 blocks";
  if (block.x < 1 || block.x > 1024) return "a block has 1 to 1024 threads";
  if (block.x % kWarpSize != 0) return "the emulator needs whole warps";
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1) {
    return "ptx.cuh has only the x axis, since y and z stop at 65,535";
  }
  if (config.dynamicSmemBytes > kMaxSharedBytes) return "too much shared memory";
  return nullptr;
}

}  // namespace

void use_architecture(std::string_view name) {
  for (const Architecture& known : kArchitectures) {
    if (known.name == name) return architecture.store(&known);
  }
  throw std::invalid_argument("JAXCONV_EMULATE must be sm_80 or sm_90, got '" + std::string(name) +
                              "'");
}

void run_backwards(bool backwards) { reversed = backwards; }
void fail_next_launch() { failing = true; }
int64_t launch_count() { return launches; }

}  // namespace jaxconv::emulator

using namespace jaxconv::emulator;

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*ordinal*/) {
  *value = architecture.load()->multiprocessors;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t /*error*/) { return last_cause; }

cudaError_t launch_emulated(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  if (const char* limit = broken_limit(config)) return fail(cudaErrorInvalidConfiguration, limit);
  if (failing.exchange(false)) return fail(cudaErrorLaunchFailure, "the emulator was told to fail");
  ++launches;
  const bool backwards = reversed;
  const auto blocks = static_cast<int>(config.gridDim.x);
  for (int n = 0; n < blocks; ++n) {
    Block block(backwards ? blocks - 1 - n : n, blocks, static_cast<int>(config.blockDim.x),
                config.dynamicSmemBytes, backwards);
    if (!block.run(thread)) {
      return fail(cudaErrorLaunchFailure, "deadlock: some threads never reached a barrier");
    }
  }
  return cudaSuccess;
}
