// A function with a stack of its own, which can stop half-way and go on later.
#pragma once

#include <ucontext.h>

#include <functional>
#include <memory>

namespace jaxconv::emulator {

class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Both return when the body suspends or ends. `start` abandons any body still suspended.
  void start(const std::function<void()>& body);
  void resume();

  // Called by the body.
  void suspend();

 private:
  static void enter();

  std::unique_ptr<char[]> stack_;
  ucontext_t context_{};
  ucontext_t caller_{};
  const std::function<void()>* body_ = nullptr;
};

}  // namespace jaxconv::emulator
