#include "cpu/support/recycling.h"

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

constexpr size_t kLeastBlockBytes = 64;
constexpr size_t kSizeClasses = 15;  // powers of two, up to 1 MiB
constexpr size_t kMostSpareBytes = size_t{4} << 20;

[[maybe_unused]] size_t size_class_of(size_t bytes) {
  return std::bit_width((std::max<size_t>(bytes, 1) - 1) / kLeastBlockBytes);
}

class Spares {
 public:
  ~Spares() {
    for (size_t size_class = 0; size_class < kSizeClasses; ++size_class) {
      while (first_[size_class]) Free()(take(size_class));
    }
  }

  void* take(size_t size_class) {
    const size_t bytes = kLeastBlockBytes << size_class;
    Link*& first = first_[size_class];
    if (!first) return allocate(static_cast<int64_t>(bytes)).release();
    bytes_ -= bytes;
    return std::exchange(first, first->next);
  }

  void keep(void* block, size_t size_class) {
    const size_t bytes = kLeastBlockBytes << size_class;
    if (bytes_ + bytes > kMostSpareBytes) return Free()(block);
    bytes_ += bytes;
    first_[size_class] = new (block) Link{first_[size_class]};
  }

 private:
  struct Link {
    Link* next;
  };

  Link* first_[kSizeClasses] = {};
  size_t bytes_ = 0;
};

[[maybe_unused]] Spares& own_spares() {
  thread_local Spares spares;
  return spares;
}

}  // namespace

#ifdef __SANITIZE_ADDRESS__
// A larger block would hide an overrun.
void* take_block(size_t bytes) { return operator new(bytes, std::align_val_t{kLeastBlockBytes}); }

void give_back_block(void* block, size_t /*bytes*/) noexcept {
  operator delete(block, std::align_val_t{kLeastBlockBytes});
}
#else
void* take_block(size_t bytes) {
  const size_t size_class = size_class_of(bytes);
  if (size_class >= kSizeClasses) return allocate(static_cast<int64_t>(bytes)).release();
  return own_spares().take(size_class);
}

void give_back_block(void* block, size_t bytes) noexcept {
  const size_t size_class = size_class_of(bytes);
  size_class < kSizeClasses ? own_spares().keep(block, size_class) : Free()(block);
}
#endif

}  // namespace jaxconv::cpu
