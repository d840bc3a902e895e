// Preloaded, it counts the allocations and the locks that one range of code asks for.
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <functional>

namespace {

std::atomic<uintptr_t> watched_begin = 0;
std::atomic<uintptr_t> watched_end = 0;
std::atomic<int> requests = 0;

void note(void* caller) {
  const auto address = reinterpret_cast<uintptr_t>(caller);
  requests += address >= watched_begin && address < watched_end;
}

template <class Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

void* operator new(size_t bytes) {
  // XLA's header copies the task that wakes a thread.
  if (bytes != sizeof(std::function<void()>)) note(__builtin_return_address(0));
  return std::malloc(bytes);
}

extern "C" {

void* aligned_alloc(size_t alignment, size_t bytes) {
  note(__builtin_return_address(0));
  static auto* const real = next<void*(size_t, size_t)>("aligned_alloc");
  return real(alignment, bytes);
}

int pthread_mutex_lock(pthread_mutex_t* mutex) {
  note(__builtin_return_address(0));
  static auto* const real = next<int(pthread_mutex_t*)>("pthread_mutex_lock");
  return real(mutex);
}

void watch(uintptr_t begin, uintptr_t end) {
  watched_begin = begin;
  watched_end = end;
}

int take_requests() { return requests.exchange(0); }
}
