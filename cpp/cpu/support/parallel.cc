#include "cpu/support/parallel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "cpu/support/cores.h"

namespace jaxconv::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// Waking from sleep takes longer than most waits here, and even yielding takes a third of a
// microsecond.
constexpr microseconds kSpin{4};
constexpr microseconds kLongestYielding{500};

void wait_a_moment(Clock::duration waited) {
  if (waited > kSpin) return std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

#ifdef __x86_64__
// The whole environment includes the x87's, which is slow to exchange and which no kernel uses.
using FloatMode = unsigned;
FloatMode float_mode() { return __builtin_ia32_stmxcsr(); }
void set_float_mode(FloatMode mode) { __builtin_ia32_ldmxcsr(mode); }
#else
using FloatMode = std::fenv_t;

FloatMode float_mode() {
  FloatMode mode;
  std::fegetenv(&mode);
  return mode;
}

void set_float_mode(const FloatMode& mode) { std::fesetenv(&mode); }
#endif

// One thread's part of a loop's items. The same thread usually has the same part of the next loop,
// and so finds the pixels that it wrote in its own cache.
struct alignas(2 * kLineBytes) Part {
  std::atomic<int64_t> next;
  int64_t end;
  std::atomic<bool> has_thread;

  // Ranges shrink as the part runs out, so that a slower thread holds little back from the others.
  Range claim() {
    for (int64_t begin = next.load(); begin < end;) {
      const int64_t size = std::max<int64_t>(1, (end - begin) / 4);
      if (next.compare_exchange_weak(begin, begin + size)) return {begin, begin + size};
    }
    return {};
  }
};

class SharedLoop {
 public:
  SharedLoop(std::span<Part> parts, int64_t count, const std::function<void(const Share&)>& work)
      : parts_(parts), work_(work) {
    for (int i = 0; i < threads(); ++i) {
      const Range own = nth_share(i, threads(), count);
      parts[i].next.store(own.begin, std::memory_order_relaxed);
      parts[i].end = own.end;
      parts[i].has_thread.store(false, std::memory_order_relaxed);
    }
  }

  int threads() const { return static_cast<int>(parts_.size()); }

  // A thread works through its own part, and then through what is left of the others.
  void drain(int thread) {
    int emptied = 0;
    const auto claim = [&] {
      for (; emptied < threads(); ++emptied) {
        if (const Range found = parts_[(thread + emptied) % threads()].claim(); found.size() > 0)
          return found;
      }
      return Range{};
    };
    Range first = claim();
    if (first.size() == 0) return;
    const auto next = [&] { return first.size() > 0 ? std::exchange(first, {}) : claim(); };
    try {
      work_(Share(thread, std::cref(next)));
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  // Gives a helper a part, and if it can, the one that it had before. The caller's is 0, which
  // here means that none is left.
  int take_part(int before) {
    for (int i = 0; i < threads() - 1; ++i) {
      const int thread = 1 + (before - 1 + i) % (threads() - 1);
      if (!parts_[thread].has_thread.exchange(true)) return thread;
    }
    return 0;
  }

  // Whether subnormals are flushed is set per thread, and must not depend on who takes an item.
  void help(int thread) {
    const FloatMode own = float_mode();
    set_float_mode(mode_);
    drain(thread);
    set_float_mode(own);
  }

  void pass_on_failure() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::span<Part> parts_;
  const std::function<void(const Share&)>& work_;
  FloatMode mode_ = float_mode();
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

// A thread takes longer to wake than a small layer takes to run, and a model's layers follow each
// other closely. So helpers linger until the next loop is due, before they go back to their pool.
// If it does not come, XLA may have been waiting for them, so they skip that place for a while.
class Forecast {
 public:
  // How long to linger after this loop. A place in a program is known by the sizes of the last few.
  Clock::duration note_loop(int64_t count, Clock::duration since_last) {
    places_[place_].note_gap(std::min<Clock::duration>(since_last, kLongestYielding));
    place_ = (8 * place_ + static_cast<size_t>(count)) % places_.size();
    return places_[place_].patience();
  }

 private:
  static constexpr microseconds kWaking{30};
  static constexpr microseconds kLongestGap{120};
  static constexpr int kMostSkips = 64;

  struct Place {
    std::chrono::duration<int16_t, std::micro> gap{};  // the latest, with no helper lingering
    uint8_t skips_left = 0;
    uint8_t skips = 0;  // after the latest miss

    Clock::duration patience() const {
      return skips_left == 0 && gap <= kLongestGap ? gap + kWaking : microseconds{};
    }

    void note_gap(Clock::duration taken) {
      if (patience() == microseconds{}) {
        gap = std::chrono::duration_cast<decltype(gap)>(taken);
        skips_left -= skips_left > 0;
      } else {
        skips_left = skips = taken < patience() ? 0 : std::clamp(2 * skips, 1, kMostSkips);
      }
    }
  };

  std::array<Place, 4096> places_{};
  size_t place_ = 0;
};

// One caller at a time, and the helpers that have been woken for its loops. A helper may start long
// after its loop has ended, so a team is never destroyed.
class Team {
 public:
  // It is the first that has no caller, so that the calls of one program meet the same helpers.
  static Team& borrow() {
    static auto* const first = new Team;
    Team* team = first;
    while (team->has_caller_.exchange(true)) team = &team->next();
    return *team;
  }

  void run(const Pool& pool, int threads, int64_t count,
           const std::function<void(const Share&)>& work) {
    if (std::ssize(parts_) < threads) parts_ = std::vector<Part>(threads);
    SharedLoop loop(std::span<Part>(parts_).first(threads), count, work);
    loop_ = &loop;
    pool_ = &pool;
    callers_core_.store(current_core(), std::memory_order_relaxed);
    const Clock::time_point start = Clock::now();
    const Clock::duration patience = forecast_.note_loop(count, start - last_end_);
    const bool lingers = patience > Clock::duration{};
    linger_until_ = lingers ? Clock::time_point::max() : Clock::time_point{};
    ++turn_;
    wake_helpers();
    let_helpers_start(start);
    loop.drain(0);
    ++turn_;
    wait_for_helpers();
    last_end_ = Clock::now();
    if (lingers) linger_until_ = last_end_ + patience;
    loop.pass_on_failure();
  }

  struct GiveBack {
    void operator()(Team* team) const { team->has_caller_ = false; }
  };

 private:
  static constexpr int kFanOut = 8;  // helpers that one thread wakes, in a few microseconds each
  static constexpr microseconds kLate{50};

  Team& next() {
    Team* known = next_.load();
    if (known) return *known;
    auto made = std::make_unique<Team>();
    return next_.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
  }

  // Only from inside a loop, since the pool lives no longer.
  void wake_helpers() {
    if (!pool_->wakes) return;
    int known = helpers_.load();
    for (int woken = 0; woken < kFanOut && known < loop_->threads() - 1;) {
      if (!helpers_.compare_exchange_weak(known, known + 1)) continue;
      ++starting_;
      try {
        pool_->schedule([this, waker = std::this_thread::get_id()] { serve(waker); });
      } catch (const std::bad_alloc&) {  // Fewer helpers still finish.
        --helpers_;
        --starting_;
        return;
      }
      ++woken;
      ++known;
    }
  }

  // Linux may wake a helper on the caller's core, and leave it there for milliseconds while another
  // core is idle. The caller gives way to one that is late, so that it can move.
  void let_helpers_start(Clock::time_point now) {
    if (starting_.load(std::memory_order_relaxed) == 0) {
      late_from_ = Clock::time_point::max();
    } else if (late_from_ == Clock::time_point::max()) {
      late_from_ = now + kLate;
    } else if (now > late_from_) {
      std::this_thread::yield();
      late_from_ = now + kLongestYielding;
    }
  }

  void avoid_the_caller(Clock::time_point now, Clock::time_point& moved) const {
    const int core = current_core();
    if (core == kUnknownCore || core != callers_core_.load(std::memory_order_relaxed)) return;
    if (now - moved < kLongestYielding) return;  // There may be more threads than cores.
    moved = now;
    leave_core(core);
  }

  void wait_for_helpers() {
    const Clock::time_point start = Clock::now();
    for (int inside = inside_.load(); inside > 0; inside = inside_.load()) {
      const Clock::duration waited = Clock::now() - start;
      waited < kLongestYielding ? wait_a_moment(waited) : inside_.wait(inside);
    }
  }

  void serve(std::thread::id waker) {
    --starting_;
    // A full pool runs a task on the waker, whose scratch memory is in use.
    if (std::this_thread::get_id() == waker) {
      --helpers_;
      return;
    }
    int thread = 1;
    uint64_t seen = 0;
    thread_local Clock::time_point moved;
    for (Clock::time_point idle_since = Clock::now();;) {
      if (const uint64_t turn = turn_.load(); std::exchange(seen, turn) != turn && turn % 2 == 1) {
        avoid_the_caller(idle_since, moved);
        if (join(turn, thread)) idle_since = Clock::now();
        continue;
      }
      const Clock::time_point now = Clock::now();
      if (now < std::min(idle_since + kLongestYielding, linger_until_.load())) {
        wait_a_moment(now - idle_since);
        continue;
      }
      --helpers_;
      if (turn_.load() == seen) return;
      ++helpers_;  // A loop has just begun, whose caller may have counted on this thread.
    }
  }

  // The caller ends the turn before it waits for those inside. So if the turn still lasts once a
  // helper is inside, the loop outlives its help.
  bool join(uint64_t turn, int& thread) {
    ++inside_;
    const int part = turn_.load() == turn ? loop_->take_part(thread) : 0;
    if (part > 0) {
      wake_helpers();
      loop_->help(thread = part);
    }
    if (--inside_ == 0) inside_.notify_one();
    return part > 0;
  }

  // The helpers watch these.
  alignas(2 * kLineBytes) std::atomic<uint64_t> turn_ = 0;  // odd while they may join `loop_`
  SharedLoop* loop_ = nullptr;
  const Pool* pool_ = nullptr;
  std::atomic<Clock::time_point> linger_until_;
  std::atomic<int> helpers_ = 0;  // that have been woken, and have not gone back to their pool
  std::atomic<int> inside_ = 0;
  std::atomic<int> starting_ = 0;  // of those that have been woken
  std::atomic<int> callers_core_ = kUnknownCore;

  alignas(2 * kLineBytes) std::atomic<bool> has_caller_ = false;
  std::atomic<Team*> next_ = nullptr;
  std::vector<Part> parts_;
  Clock::time_point last_end_;
  Clock::time_point late_from_ = Clock::time_point::max();
  Forecast forecast_;
};

}  // namespace

void run_loop(const Pool& pool, int64_t count, const std::function<void(const Share&)>& work) {
  const int threads = static_cast<int>(std::min<int64_t>(pool.threads, count));
  if (threads <= 1) {
    Range all{0, count};
    return work(Share(0, [&] { return std::exchange(all, {}); }));
  }
  const std::unique_ptr<Team, Team::GiveBack> team(&Team::borrow());
  team->run(pool, threads, count, work);
}

}  // namespace jaxconv::cpu
