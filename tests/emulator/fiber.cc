#include "fiber.h"

namespace jaxconv::emulator {
namespace {

constexpr size_t kStackBytes = size_t{128} << 10;

thread_local Fiber* starting = nullptr;

}  // namespace

Fiber::Fiber() : stack_(new char[kStackBytes]) { getcontext(&context_); }

void Fiber::enter() { (*starting->body_)(); }

void Fiber::start(const std::function<void()>& body) {
  body_ = &body;
  context_.uc_stack.ss_sp = stack_.get();
  context_.uc_stack.ss_size = kStackBytes;
  context_.uc_link = &caller_;
  makecontext(&context_, enter, 0);
  starting = this;
  resume();
}

void Fiber::resume() { swapcontext(&caller_, &context_); }

void Fiber::suspend() { swapcontext(&context_, &caller_); }

}  // namespace jaxconv::emulator
