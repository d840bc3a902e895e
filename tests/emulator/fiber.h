// A function with a stack of its own, which can stop half-way and go on later.
#pragma once

#include <ucontext.h>

#include <csetjmp>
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
  // A place to go on from, and the stack that it is on.
  struct Side {
    std::jmp_buf registers;
    const void* stack = nullptr;
    size_t stack_bytes = 0;
  };

  static void enter();
  void switch_sides(Side& from, Side& to, const ucontext_t* first_entry);

  std::unique_ptr<char[]> stack_;
  ucontext_t entry_{};
  Side own_{};
  Side caller_{};
  const std::function<void()>* body_ = nullptr;
  bool is_idle_ = false;  // its last body ended, and it waits for the next
};

}  // namespace jaxconv::emulator
