// One thread block. Each thread runs until it must wait for others, and each warp runs as far as it
// can before the next one moves: the schedule under which a missing barrier shows soonest.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "barriers.h"
#include "box_stores.h"
#include "fiber.h"
#include "shared_memory.h"
#include "warpgroups.h"

namespace jaxconv::emulator {

struct Options {
  bool backwards = false;  // runs blocks, warps and lanes from the last to the first
  bool counts_banks = false;
  int64_t last_blocks = 0;  // if not zero, the blocks before these are left out: with -1, all
};

// An instruction of a whole warp. It gets what each lane brought.
using Collective = void (*)(void* const* lanes);

class [[gnu::visibility("default")]] Block {
 public:
  Block(int index, int count, int threads, size_t shared_bytes, const Options& options);

  // Null, or the fault that stopped the kernel. The process runs one block at a time.
  const char* run(const std::function<void()>& kernel);

  // For the running kernel.
  static Block& current() { return *running_; }
  int index() const { return index_; }
  int count() const { return count_; }
  int thread() const { return thread_; }
  SharedMemory& shared() { return shared_; }
  Warpgroups& warpgroups() { return warpgroups_; }
  Barriers& barriers() { return barriers_; }
  BoxStores& stores() { return stores_; }
  void wait_for_phase(const uint64_t* barrier, unsigned parity);
  void meet_block() { wait(State::kAtBlockBarrier); }
  void meet_warpgroup() { wait(State::kAtWarpgroupBarrier); }
  void meet_warp(Collective collective, void* operands);
  void fail(const char* fault);  // does not return

 private:
  enum class State : uint8_t {
    kNew,
    kReady,
    kAtCollective,
    kAtBlockBarrier,
    kAtWarpgroupBarrier,
    kAtPhase,
    kDone,
    kFailed
  };

  struct Thread {
    State state = State::kNew;
    Fiber* fiber = nullptr;
    Collective collective = nullptr;
    const uint64_t* barrier = nullptr;
    unsigned parity = 0;
  };

  int in_order(int n, int count) const { return backwards_ ? count - 1 - n : n; }
  void run_warp(int warp);
  void run_new_lanes();
  bool run_collective(int first);
  void wait(State state);
  bool release_warpgroups();
  bool release_ended_phases();
  bool release(int first, int count, State state);

  static Block* running_;  // Generated kernels are libraries of their own, and share this one.

  int index_;
  int count_;
  bool backwards_;
  SharedMemory shared_;
  Warpgroups warpgroups_;
  Barriers barriers_;
  BoxStores stores_;
  std::vector<Thread> threads_;
  std::vector<void*> operands_;
  const std::function<void()>* kernel_ = nullptr;
  const char* fault_ = nullptr;
  Fiber* fiber_ = nullptr;
  int thread_ = 0;
};

}  // namespace jaxconv::emulator
