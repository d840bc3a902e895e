// A stand-in for XLA's pool: a fixed number of threads and one queue.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/support/parallel.h"

class ThreadPool {
 public:
  explicit ThreadPool(int threads) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { serve(); });
  }

  // Runs what is still queued.
  ~ThreadPool() {
    for (size_t i = 0; i < threads_.size(); ++i) schedule(nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  void schedule(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    ready_.notify_one();
  }

  jaxconv::cpu::Pool view() {
    return {static_cast<int>(threads_.size()), [this](auto task) { schedule(std::move(task)); }};
  }

 private:
  void serve() {
    while (const std::function<void()> task = next()) task();
  }

  std::function<void()> next() {
    std::unique_lock lock(mutex_);
    ready_.wait(lock, [&] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
};
