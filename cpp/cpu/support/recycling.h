// Small blocks of memory that each thread keeps, so that a call seldom meets the system's
// allocator.
#pragma once

#include <cstddef>
#include <vector>

namespace jaxconv::cpu {

// The block starts on a cache line, and holds stale values.
void* take_block(size_t bytes);
void give_back_block(void* block, size_t bytes) noexcept;

template <class T>
struct Recycling {
  using value_type = T;

  Recycling() = default;
  template <class Other>
  explicit Recycling(const Recycling<Other>& /*other*/) {}

  T* allocate(size_t count) { return static_cast<T*>(take_block(count * sizeof(T))); }
  void deallocate(T* block, size_t count) {
    give_back_block(static_cast<void*>(block), count * sizeof(T));
  }
  bool operator==(const Recycling&) const = default;
};

// For the tables that last no longer than a call.
template <class T>
using List = std::vector<T, Recycling<T>>;

}  // namespace jaxconv::cpu
