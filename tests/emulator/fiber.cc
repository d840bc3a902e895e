// A fiber first starts with setcontext, and then switches with _longjmp, which makes no system
// call. The fortified _longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "fiber.h"

#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace jaxconv::emulator {
namespace {

constexpr size_t kStackBytes = size_t{128} << 10;

thread_local Fiber* starting = nullptr;

// AddressSanitizer must be told which stack is in use.
#ifdef __SANITIZE_ADDRESS__
void leave_for(const void* stack, size_t bytes) {
  __sanitizer_start_switch_fiber(nullptr, stack, bytes);
}
void arrive_from(const void** stack, size_t* bytes) {
  __sanitizer_finish_switch_fiber(nullptr, stack, bytes);
}
#else
void leave_for(const void* /*stack*/, size_t /*bytes*/) {}
void arrive_from(const void** /*stack*/, size_t* /*bytes*/) {}
#endif

}  // namespace

Fiber::Fiber() : stack_(new char[kStackBytes]) {
  getcontext(&entry_);
  own_.stack = stack_.get();
  own_.stack_bytes = kStackBytes;
}

void Fiber::enter() {
  Fiber& fiber = *starting;
  arrive_from(&fiber.caller_.stack, &fiber.caller_.stack_bytes);
  while (true) {
    (*fiber.body_)();
    fiber.is_idle_ = true;
    fiber.suspend();
  }
}

void Fiber::start(const std::function<void()>& body) {
  body_ = &body;
  if (std::exchange(is_idle_, false)) return resume();
  entry_.uc_stack.ss_sp = stack_.get();
  entry_.uc_stack.ss_size = kStackBytes;
  makecontext(&entry_, enter, 0);
  starting = this;
  switch_sides(caller_, own_, &entry_);
}

void Fiber::resume() { switch_sides(caller_, own_, nullptr); }

void Fiber::suspend() { switch_sides(own_, caller_, nullptr); }

void Fiber::switch_sides(Side& from, Side& to, const ucontext_t* first_entry) {
  if (_setjmp(from.registers) != 0) return arrive_from(&to.stack, &to.stack_bytes);
  leave_for(to.stack, to.stack_bytes);
  if (first_entry) setcontext(first_entry);
  _longjmp(to.registers, 1);
}

}  // namespace jaxconv::emulator
