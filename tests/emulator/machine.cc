#include "machine.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "cuda_runtime.h"

namespace jaxconv::emulator {
namespace {

struct Architecture {
  std::string_view name;
  int major;
  int minor;
  int multiprocessors;
  int shared_bytes;
};

// T4, A100, RTX 4090 and H100.
constexpr Architecture kArchitectures[] = {{"sm_75", 7, 5, 40, 64 << 10},
                                           {"sm_80", 8, 0, 108, 163 << 10},
                                           {"sm_89", 8, 9, 128, 99 << 10},
                                           {"sm_90", 9, 0, 132, 227 << 10}};

constexpr size_t kDefaultSharedBytes = size_t{48} << 10;

struct Machine {
  Architecture architecture = kArchitectures[0];
  int compiled_for = 75;
  std::map<const void*, size_t> raised_shared_limits;  // by kernel
  Options options;
  bool failing = false;
  Counts counts;
};

// The machine, under a lock, since XLA may call handlers from several threads.
class Locked {
 public:
  Machine* operator->() const {
    static Machine machine;
    return &machine;
  }

 private:
  static inline std::mutex mutex_;
  std::scoped_lock<std::mutex> lock_{mutex_};
};

thread_local const char* last_cause = "";

cudaError_t fail(cudaError_t error, const char* cause) {
  last_cause = cause;
  return error;
}

const char* broken_limit(const cudaLaunchConfig_t& config, size_t shared_limit) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.x < 1 || grid.x > INT32_MAX) return "a grid has 1 to 2^31 - 1 blocks";
  if (block.x < 1 || block.x > 1024) return "a block has 1 to 1024 threads";
  if (block.x % kWarpSize != 0) return "the emulator needs whole warps";
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1) {
    return "ptx.cuh has only the x axis, since y and z stop at 65,535";
  }
  if (config.dynamicSmemBytes > std::max(shared_limit, kDefaultSharedBytes)) {
    return "more shared memory than the kernel's limit";
  }
  return nullptr;
}

}  // namespace

void use_architecture(std::string_view name, int compiled_for, int multiprocessors) {
  const auto* found = std::ranges::find(kArchitectures, name, &Architecture::name);
  if (found == std::end(kArchitectures)) {
    throw std::invalid_argument("JAXCONV_EMULATE must be sm_75, sm_80, sm_89 or sm_90, got '" +
                                std::string(name) + "'");
  }
  const Locked machine;
  machine->architecture = *found;
  if (multiprocessors > 0) machine->architecture.multiprocessors = multiprocessors;
  machine->compiled_for = compiled_for ? compiled_for : 10 * found->major + found->minor;
  machine->raised_shared_limits.clear();
}

void set_options(const Options& options) { Locked()->options = options; }
void fail_next_launch() { Locked()->failing = true; }
Counts take_counts() { return std::exchange(Locked()->counts, {}); }

}  // namespace jaxconv::emulator

using namespace jaxconv::emulator;

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int /*ordinal*/) { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*ordinal*/) {
  const Architecture card = Locked()->architecture;
  const int values[] = {card.major, card.minor, card.multiprocessors, card.shared_bytes};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t /*error*/) { return last_cause; }

cudaError_t fail_with(const char* cause) { return fail(cudaErrorLaunchFailure, cause); }

cudaFuncAttributes load_kernel(const void* kernel) {
  const Locked machine;
  machine->counts.loaded.insert(kernel);
  const size_t limit = std::max(machine->raised_shared_limits[kernel], kDefaultSharedBytes);
  return {machine->compiled_for, static_cast<int>(limit)};
}

cudaError_t raise_shared_limit(const void* kernel, int bytes) {
  const Locked machine;
  if (bytes > machine->architecture.shared_bytes) {
    return fail(cudaErrorInvalidConfiguration, "more shared memory than the card has");
  }
  machine->raised_shared_limits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch_emulated(const cudaLaunchConfig_t& config, const void* kernel,
                            const std::function<void()>& thread) {
  const size_t shared_limit = Locked()->raised_shared_limits[kernel];
  if (const char* limit = broken_limit(config, shared_limit))
    return fail(cudaErrorInvalidConfiguration, limit);
  if (std::exchange(Locked()->failing, false))
    return fail(cudaErrorLaunchFailure, "the emulator was told to fail");
  ++Locked()->counts.launches;
  Locked()->counts.launched.insert(kernel);

  const Options options = Locked()->options;
  const auto blocks = static_cast<int>(config.gridDim.x);
  const int skipped = options.last_blocks != 0
                          ? static_cast<int>(std::max<int64_t>(blocks - options.last_blocks, 0))
                          : 0;
  for (int n = skipped; n < blocks; ++n) {
    Block block(options.backwards ? blocks - 1 - (n - skipped) : n, blocks,
                static_cast<int>(config.blockDim.x), config.dynamicSmemBytes, options);
    if (const char* fault = block.run(thread)) return fail(cudaErrorLaunchFailure, fault);
    const Locked machine;
    machine->counts.banks.wavefronts += block.shared().bank_counts().wavefronts;
    machine->counts.banks.conflicts += block.shared().bank_counts().conflicts;
    machine->counts.copied_bytes += block.shared().copied_bytes();
  }
  return cudaSuccess;
}
