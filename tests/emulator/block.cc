#include "block.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <span>

namespace jaxconv::emulator {
namespace {

Fiber& nth_fiber(size_t n) {
  static std::deque<Fiber> fibers;
  while (fibers.size() <= n) fibers.emplace_back();
  return fibers[n];
}

}  // namespace

Block* Block::running_ = nullptr;

Block::Block(int index, int count, int threads, size_t shared_bytes, const Options& options)
    : index_(index),
      count_(count),
      backwards_(options.backwards),
      shared_(shared_bytes, threads, options.counts_banks),
      warpgroups_(shared_, threads),
      barriers_(shared_),
      stores_(shared_, threads),
      threads_(threads),
      operands_(threads) {}

const char* Block::run(const std::function<void()>& kernel) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  running_ = this;
  kernel_ = &kernel;
  const auto threads = static_cast<int>(threads_.size());
  const int warps = threads / kWarpSize;
  do {
    for (int n = 0; n < warps; ++n) run_warp(in_order(n, warps));
    if (!fault_) shared_.count_noted_accesses();
  } while (!fault_ && (release(0, threads, State::kAtBlockBarrier) || release_warpgroups() ||
                       release_ended_phases()));
  running_ = nullptr;
  if (fault_) return fault_;
  if (std::ranges::count(threads_, State::kDone, &Thread::state) == threads)
    return barriers_.has_copies() || stores_.has_pending() ? "a block ended with a copy in flight"
                                                           : warpgroups_.fault_at_exit();
  return "deadlock: some threads never reached a barrier, or their warp's instruction";
}

void Block::run_warp(int warp) {
  const std::function<void()> body = [this] { run_new_lanes(); };
  do {
    for (int n = 0; n < kWarpSize; ++n) {
      thread_ = warp * kWarpSize + in_order(n, kWarpSize);
      if (threads_[thread_].state == State::kNew) {
        fiber_ = &nth_fiber(thread_);
        fiber_->start(body);
      } else if (threads_[thread_].state == State::kReady) {
        fiber_ = threads_[thread_].fiber;
        fiber_->resume();
      }
    }
  } while (run_collective(warp * kWarpSize));
}

// Starting a fiber is slow, so a thread that ends hands its fiber to the next lane if that is new.
void Block::run_new_lanes() {
  while (true) {
    (*kernel_)();
    threads_[thread_].state = State::kDone;
    const int lane = thread_ % kWarpSize;
    const int next = thread_ + (backwards_ ? -1 : 1);
    if (lane == in_order(kWarpSize - 1, kWarpSize) || threads_[next].state != State::kNew) return;
    thread_ = next;
  }
}

bool Block::run_collective(int first) {
  const std::span<Thread> warp(&threads_[first], kWarpSize);
  const Collective collective = warp[0].collective;
  if (std::ranges::count(warp, collective, &Thread::collective) != kWarpSize) return false;
  if (!release(first, kWarpSize, State::kAtCollective)) return false;
  collective(&operands_[first]);
  return true;
}

void Block::meet_warp(Collective collective, void* operands) {
  threads_[thread_].collective = collective;
  operands_[thread_] = operands;
  wait(State::kAtCollective);
}

void Block::wait_for_phase(const uint64_t* barrier, unsigned parity) {
  if (!barriers_.exists(barrier)) fail(Barriers::kMissing);
  if (barriers_.has_ended(barrier, parity)) return;
  threads_[thread_].barrier = barrier;
  threads_[thread_].parity = parity;
  wait(State::kAtPhase);
}

bool Block::release_warpgroups() {
  bool any = false;
  for (int first = 0; first + kWarpgroupSize <= std::ssize(threads_); first += kWarpgroupSize)
    any |= release(first, kWarpgroupSize, State::kAtWarpgroupBarrier);
  return any;
}

bool Block::release_ended_phases() {
  bool any = false;
  for (Thread& thread : threads_) {
    if (thread.state != State::kAtPhase || !barriers_.has_ended(thread.barrier, thread.parity))
      continue;
    thread.state = State::kReady;
    any = true;
  }
  return any;
}

void Block::fail(const char* fault) {
  if (!fault_) fault_ = fault;
  wait(State::kFailed);
}

void Block::wait(State state) {
  threads_[thread_].state = state;
  threads_[thread_].fiber = fiber_;
  fiber_->suspend();
}

bool Block::release(int first, int count, State state) {
  const std::span<Thread> waiting(&threads_[first], count);
  if (std::ranges::count(waiting, state, &Thread::state) != count) return false;
  for (Thread& thread : waiting) thread.state = State::kReady;
  return true;
}

}  // namespace jaxconv::emulator
