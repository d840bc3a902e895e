// One thread block. Each thread runs until it must wait for others, and each warp runs as far as it
// can before the next one moves: the schedule under which a missing barrier shows soonest.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "fiber.h"

namespace jaxconv::emulator {

inline constexpr int kWarpSize = 32;

class Block {
 public:
  // Shared memory has its exact size, for AddressSanitizer, and starts as NaN in every float type.
  Block(int index, int count, int threads, size_t shared_bytes, bool backwards);

  // False if threads were left waiting for others that never came.
  bool run(const std::function<void()>& kernel);

  // For the running kernel.
  static Block& current();
  int index() const { return index_; }
  int count() const { return count_; }
  int thread() const { return thread_; }
  void* shared_memory() const { return shared_.get(); }
  void* warp_slot(int lane) { return &slots_[thread_ - thread_ % kWarpSize + lane]; }
  void meet_block() { wait(State::kAtBlockBarrier); }
  void meet_warp() { wait(State::kAtWarpBarrier); }

 private:
  enum class State : uint8_t { kNew, kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

  struct Free {
    void operator()(void* memory) const;
  };

  int in_order(int n, int count) const { return backwards_ ? count - 1 - n : n; }
  void run_warp(int warp);
  void run_new_lanes();
  void wait(State state);
  bool release(int first, int count, State state);

  int index_;
  int count_;
  bool backwards_;
  std::unique_ptr<void, Free> shared_;
  std::vector<State> states_;
  std::vector<Fiber*> fibers_;
  std::vector<uint64_t> slots_;
  const std::function<void()>* kernel_ = nullptr;
  Fiber* fiber_ = nullptr;
  int thread_ = 0;
};

}  // namespace jaxconv::emulator
