// Loops that start on the pool's own threads, with all of them busy, and loops that throw. With
// the argument "race", items share a counter, which shows that ThreadSanitizer is watching.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <latch>
#include <stdexcept>

#include "thread_pool.h"

namespace {

using jaxconv::cpu::parallel_for;
using jaxconv::cpu::Pool;

// The items' writes are plain, so a missing happens-before edge is a reported race.
bool visits_each_item_once(const Pool& pool, int count) {
  std::vector<int> visits(count);
  parallel_for(pool, count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i];
    std::this_thread::yield();
  });
  return std::ranges::count(visits, 1) == count;
}

bool passes_on_an_exception(const Pool& pool, int count) {
  try {
    parallel_for(pool, count, [](int64_t, int64_t) { throw std::runtime_error("expected"); });
  } catch (const std::runtime_error&) {
    return true;
  }
  return false;
}

// XLA runs a task at once if its queue is full. That thread is still inside its own call.
bool takes_no_foreign_items() {
  const Pool full{2, [](const auto& task) { task(); }};
  std::atomic<int> foreign = 0;
  const auto call = [&] {
    const std::thread::id caller = std::this_thread::get_id();
    for (int i = 0; i < 2000; ++i) {
      parallel_for(full, 8, [&](int64_t, int64_t) {
        foreign += std::this_thread::get_id() != caller;
        std::this_thread::yield();
      });
    }
  };
  std::thread other(call);
  call();
  other.join();
  return foreign == 0;
}

void race() {
  ThreadPool threads(2);
  int counter = 0;
  std::atomic<int> arrived = 0;
  parallel_for(threads.view(), 2, [&](int64_t, int64_t) {
    ++counter;
    arrived.fetch_add(1, std::memory_order_relaxed);
    while (arrived.load(std::memory_order_relaxed) < 2) std::this_thread::yield();
  });
}

}  // namespace

int main(int count, char** /*arguments*/) {
  if (count > 1) race();
  if (!takes_no_foreign_items()) return 1;
  constexpr int kCallers = 6;
  std::atomic<int> passed = 0;
  for (const int size : {1, 2, 3, 16}) {
    std::latch finished(kCallers);
    ThreadPool threads(size);
    const auto call = [&] {
      for (int items = 1; items <= 200; ++items) {
        passed += visits_each_item_once(threads.view(), items) &&
                  passes_on_an_exception(threads.view(), items);
      }
      finished.count_down();
    };
    for (int i = 1; i < kCallers; ++i) threads.schedule(call);
    call();
    finished.wait();
  }
  std::printf("%d loops passed\n", passed.load());
}
