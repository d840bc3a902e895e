#include "block.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <new>
#include <span>

namespace jaxconv::emulator {
namespace {

constexpr std::align_val_t kSharedAlignment{128};

thread_local Block* running = nullptr;

Fiber& nth_fiber(size_t n) {
  thread_local std::deque<Fiber> fibers;
  while (fibers.size() <= n) fibers.emplace_back();
  return fibers[n];
}

}  // namespace

void Block::Free::operator()(void* memory) const { operator delete(memory, kSharedAlignment); }

Block::Block(int index, int count, int threads, size_t shared_bytes, bool backwards)
    : index_(index),
      count_(count),
      backwards_(backwards),
      shared_(operator new(shared_bytes, kSharedAlignment)),
      states_(threads, State::kNew),
      fibers_(threads),
      slots_(threads) {
  std::memset(shared_.get(), 0xff, shared_bytes);
}

Block& Block::current() { return *running; }

bool Block::run(const std::function<void()>& kernel) {
  running = this;
  kernel_ = &kernel;
  const auto threads = static_cast<int>(states_.size());
  const int warps = threads / kWarpSize;
  do {
    for (int n = 0; n < warps; ++n) run_warp(in_order(n, warps));
  } while (release(0, threads, State::kAtBlockBarrier));
  running = nullptr;
  return std::ranges::count(states_, State::kDone) == threads;
}

void Block::run_warp(int warp) {
  const std::function<void()> body = [this] { run_new_lanes(); };
  do {
    for (int n = 0; n < kWarpSize; ++n) {
      thread_ = warp * kWarpSize + in_order(n, kWarpSize);
      if (states_[thread_] == State::kNew) {
        fiber_ = &nth_fiber(thread_);
        fiber_->start(body);
      } else if (states_[thread_] == State::kReady) {
        fiber_ = fibers_[thread_];
        fiber_->resume();
      }
    }
  } while (release(warp * kWarpSize, kWarpSize, State::kAtWarpBarrier));
}

// Switching fibers is slow, so a thread that ends hands its fiber to the next lane if that is new.
void Block::run_new_lanes() {
  while (true) {
    (*kernel_)();
    states_[thread_] = State::kDone;
    const int lane = thread_ % kWarpSize;
    const int next = thread_ + (backwards_ ? -1 : 1);
    if (lane == in_order(kWarpSize - 1, kWarpSize) || states_[next] != State::kNew) return;
    thread_ = next;
  }
}

void Block::wait(State state) {
  states_[thread_] = state;
  fibers_[thread_] = fiber_;
  fiber_->suspend();
}

bool Block::release(int first, int count, State state) {
  const std::span<State> waiting = std::span(states_).subspan(first, count);
  if (std::ranges::count(waiting, state) != count) return false;
  std::ranges::fill(waiting, State::kReady);
  return true;
}

}  // namespace jaxconv::emulator
