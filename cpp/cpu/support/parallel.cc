#include "cpu/support/parallel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace jaxconv::cpu {
namespace {

constexpr int kFanOut = 8;  // helpers that one thread wakes, which takes it a few microseconds each

class Loop;
void help_with(std::shared_ptr<Loop> loop, std::thread::id waker);

// Shared with helpers that may start after the call has returned. Those find nothing to claim, and
// so never touch `work` or `pool`.
class Loop : public std::enable_shared_from_this<Loop> {
 public:
  Loop(const Pool& pool, int64_t count, int threads, const std::function<void(const Share&)>& work)
      : pool_(&pool), count_(count), threads_(threads), work_(&work) {
    std::fegetenv(&environment_);
  }

  void want_helpers(int count) { unwoken_ = count; }

  void drain() {
    // Only an exception leaves items for a second round.
    for (Range first = claim(); first.size() > 0; first = claim()) {
      int64_t claimed = first.size();
      wake_helpers();
      try {
        (*work_)(Share([&] {
          if (first.size() > 0) return std::exchange(first, {});
          const Range next = claim();
          claimed += next.size();
          return next;
        }));
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      if (done_.fetch_add(claimed) + claimed == count_) done_.notify_one();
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
  // Only with items in hand, since those keep the call from returning.
  void wake_helpers() {
    try {
      for (int i = 0; i < kFanOut && unwoken_.fetch_sub(1) > 0; ++i) {
        pool_->schedule([loop = shared_from_this(), waker = std::this_thread::get_id()] {
          help_with(loop, waker);
        });
      }
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): fewer helpers still finish
    }
  }

  // Ranges shrink as the work runs out: long ones keep neighbours in one cache, short ones balance.
  Range claim() {
    for (int64_t begin = next_.load(); begin < count_;) {
      const int64_t size = std::max<int64_t>(1, (count_ - begin) / (2 * threads_));
      if (next_.compare_exchange_weak(begin, begin + size)) return {begin, begin + size};
    }
    return {};
  }

  const Pool* pool_;
  const int64_t count_;
  const int64_t threads_;
  const std::function<void(const Share&)>* work_;
  std::fenv_t environment_{};
  std::atomic<int> unwoken_ = 0;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> done_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

// A thread takes longer to wake than a small layer takes to run, and a model's layers follow each
// other closely. So a helper lingers here for a moment, before it goes back to its pool.
// XLA's own tasks must wait for it meanwhile, so it stops lingering at a place where no loop has
// followed soon of late. A place in a program is known by the sizes of the last few loops.
class Lobby {
 public:
  // Hands the loop to at most that many helpers, and returns their number.
  int offer(const std::shared_ptr<Loop>& loop, int64_t count, int wanted) {
    const std::scoped_lock lock(mutex_);
    const bool is_soon = Clock::now() < last_end_.load() + kLinger;
    misses_[place_] = is_soon ? 0 : std::min(misses_[place_] + 1, kMostMisses);
    place_ = (8 * place_ + static_cast<size_t>(count)) % misses_.size();
    int given = 0;
    for (; given < wanted && !seats_.empty(); ++given) {
      seats_.back()->loop = loop;
      seats_.back()->is_called = true;
      seats_.pop_back();
    }
    return given;
  }

  void note_end() { last_end_ = Clock::now(); }

  // The next loop, or none if that does not come soon.
  std::shared_ptr<Loop> wait() {
    Seat seat;
    std::unique_lock lock(mutex_);
    if (misses_[place_] == kMostMisses) return nullptr;
    seats_.push_back(&seat);
    lock.unlock();
    const auto patience = Clock::now() + kLinger;
    while (!seat.is_called && Clock::now() < patience) std::this_thread::yield();
    lock.lock();
    std::erase(seats_, &seat);
    return seat.loop;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kLinger{40};
  static constexpr int kMostMisses = 4;

  struct Seat {
    std::shared_ptr<Loop> loop;
    std::atomic<bool> is_called = false;
  };

  std::mutex mutex_;
  std::vector<Seat*> seats_;
  std::array<int, 4096> misses_{};  // in a row, for each place
  size_t place_ = 0;
  std::atomic<Clock::time_point> last_end_;
};

Lobby& lobby() {
  static auto* const only = new Lobby;  // helpers may still linger while the process exits
  return *only;
}

void help_with(std::shared_ptr<Loop> loop, std::thread::id waker) {
  // A full pool runs a task on the waker, whose scratch memory another loop would overwrite.
  if (std::this_thread::get_id() == waker) return;
  for (; loop; loop = lobby().wait()) loop->help();
}

}  // namespace

void share_out(const Pool& pool, int64_t count, const std::function<void(const Share&)>& work) {
  const int threads = static_cast<int>(std::min<int64_t>(pool.threads, count));
  if (threads <= 1) {
    Range all{0, count};
    return work(Share([&] { return std::exchange(all, {}); }));
  }
  const auto loop = std::make_shared<Loop>(pool, count, threads, work);
  loop->want_helpers(threads - 1 - lobby().offer(loop, count, threads - 1));
  loop->drain();
  loop->wait();
  lobby().note_end();
}

void parallel_for(const Pool& pool, int64_t count,
                  const std::function<void(int64_t, int64_t)>& body) {
  share_out(pool, count, [&](const Share& share) {
    share.for_each_range([&](Range range) { body(range.begin, range.end); });
  });
}

}  // namespace jaxconv::cpu
