#include "cpu/runtime/parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>

namespace jaxconv::cpu {
namespace {

// Shared with helpers that may start after the call has returned. Those find nothing to claim, and
// so never touch `body`.
class Loop {
 public:
  Loop(int64_t count, int threads, const std::function<void(int64_t, int64_t)>& body)
      : count_(count), threads_(threads), body_(&body) {
    std::fegetenv(&environment_);
  }

  // Ranges shrink as the work runs out: long ones keep neighbours in one cache, short ones balance.
  void drain() {
    int64_t begin = next_.load();
    while (begin < count_) {
      const int64_t size = std::max<int64_t>(1, (count_ - begin) / (2 * threads_));
      if (!next_.compare_exchange_weak(begin, begin + size)) continue;
      try {
        (*body_)(begin, begin + size);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      if (done_.fetch_add(size) + size == count_) done_.notify_one();
      begin = next_.load();
    }
  }

  // Whether subnormals are flushed is set per thread, and must not depend on who takes an item.
  void help() {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    drain();
    std::fesetenv(&own);
  }

  // The last items end soon, and waking from sleep takes longer than most of them.
  void wait() {
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
    for (int64_t done = done_.load(); done < count_; done = done_.load()) {
      if (std::chrono::steady_clock::now() < patience) {
        std::this_thread::yield();
      } else {
        done_.wait(done);
      }
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t count_;
  const int64_t threads_;
  const std::function<void(int64_t, int64_t)>* body_;
  std::fenv_t environment_{};
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> done_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

void parallel_for(const Pool& pool, int64_t count,
                  const std::function<void(int64_t, int64_t)>& body) {
  const int threads = static_cast<int>(std::min<int64_t>(pool.threads, count));
  if (threads <= 1) return body(0, count);
  const auto loop = std::make_shared<Loop>(count, threads, body);
  try {
    for (int i = 1; i < threads; ++i) pool.schedule([loop] { loop->help(); });
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): fewer helpers still finish
  }
  loop->drain();
  loop->wait();
}

}  // namespace jaxconv::cpu
