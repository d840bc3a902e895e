#include "cpu/runtime/large_blocks.h"

#include <cstdint>
#include <cstdlib>

#if defined(__GLIBC__) && defined(__LP64__)

#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <fstream>
#include <span>
#include <thread>

namespace jaxconv::cpu {
namespace {

constexpr size_t kLargeBytes = 4 << 20;
constexpr size_t kWorthWaitingBytes = 32 << 20;

uintptr_t page_of(uintptr_t address) { return address & -static_cast<uintptr_t>(getpagesize()); }

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): ELF holds integers
}

size_t gap_before_aligned(void* block, size_t alignment) {
  return -reinterpret_cast<uintptr_t>(block) % alignment;
}

// malloc takes the best fit, which is normally the block of the step before. posix_memalign would
// pass over that hole, because it asks for some bytes more.
uintptr_t best_fit(size_t alignment, size_t bytes) {
  constexpr size_t kChunkHeader = 8;
  constexpr size_t kLeastChunk = 32;
  void* block = std::malloc(bytes);
  if (const size_t gap = gap_before_aligned(block, alignment)) {
    // The hole has merged with a sliver before it. Holding that back leaves the rest aligned.
    void* sliver = std::realloc(block, (gap < kLeastChunk ? gap + alignment : gap) - kChunkHeader);
    block = std::malloc(bytes);
    std::free(sliver);
  }
  if (gap_before_aligned(block, alignment) != 0) {
    std::free(block);
    if (posix_memalign(&block, alignment, bytes) != 0) return 0;
  }
  return reinterpret_cast<uintptr_t>(block);
}

bool is_resident(uintptr_t address) {
  unsigned char state = 0;
  return mincore(at<void>(page_of(address)), 1, &state) == 0 && (state & 1) != 0;
}

size_t resident_bytes() {
  size_t total = 0;
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> total >> pages;
  return pages * getpagesize();
}

// Gives the pages of free blocks back before a block takes new ones. Growing steps leave holes in
// the heap, which smaller ones fill again: one such block may stay, so that two programs can take
// turns.
void make_room(size_t bytes, bool heap_grows) {
  static std::atomic<size_t> limit = 0;
  if (!heap_grows && resident_bytes() + bytes <= limit) return;
  malloc_trim(0);
  limit = std::max(limit.load(), resident_bytes() + 2 * bytes);
}

int allocate_aligned(void** result, size_t alignment, size_t bytes) {
  if (bytes < kLargeBytes || alignment == 0) return posix_memalign(result, alignment, bytes);
  static std::atomic<uintptr_t> highest_end = 0;
  uintptr_t block = best_fit(alignment, bytes);
  const auto is_new = [&] { return block != 0 && block + bytes / 2 > highest_end; };

  // XLA announces a step's results just before it frees the step's block. Waiting for that costs
  // far less than the page faults of a second block would.
  if (is_new() && bytes >= kWorthWaitingBytes) {
    std::free(at<void>(block));
    std::this_thread::sleep_for(std::chrono::milliseconds(4));
    block = best_fit(alignment, bytes);
  }
  if (block == 0) return ENOMEM;
  if (bytes >= kWorthWaitingBytes && !is_resident(block + bytes / 2)) make_room(bytes, is_new());
  if (is_new()) {
    highest_end = block + bytes;
    madvise(at<void>(page_of(block)), bytes, MADV_HUGEPAGE);
  }
  *at<char>(block + bytes / 2) = 0;  // the page that is looked at, even if XLA never uses it
  *result = at<void>(block);
  return 0;
}

// The entries of a library's dynamic section that say where it keeps the addresses of its imports.
struct Imports {
  const ElfW(Sym) * symbols = nullptr;
  const char* names = nullptr;
  const ElfW(Rela) * relocations = nullptr;
  size_t bytes = 0;

  explicit Imports(const ElfW(Dyn) * entry) {
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_SYMTAB) symbols = at<ElfW(Sym)>(entry->d_un.d_ptr);
      if (entry->d_tag == DT_STRTAB) names = at<char>(entry->d_un.d_ptr);
      if (entry->d_tag == DT_JMPREL) relocations = at<ElfW(Rela)>(entry->d_un.d_ptr);
      if (entry->d_tag == DT_PLTRELSZ) bytes = entry->d_un.d_val;
    }
  }

  // Of the address of that function within the library, or zero.
  uintptr_t offset_of(std::string_view name) const {
    for (const ElfW(Rela) & each : std::span(relocations, bytes / sizeof(ElfW(Rela)))) {
      if (name == names + symbols[ELF64_R_SYM(each.r_info)].st_name) return each.r_offset;
    }
    return 0;
  }
};

bool wrap_in(const dl_phdr_info& library) {
  uintptr_t slot = 0;
  uintptr_t read_only_end = 0;
  for (const ElfW(Phdr) & header : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    const uintptr_t start = library.dlpi_addr + header.p_vaddr;
    if (header.p_type == PT_GNU_RELRO) read_only_end = page_of(start + header.p_memsz);
    // The loader makes the addresses absolute only in a section that it can write.
    if (header.p_type != PT_DYNAMIC || (header.p_flags & PF_W) == 0) continue;
    const uintptr_t offset = Imports(at<ElfW(Dyn)>(start)).offset_of("posix_memalign");
    if (offset != 0) slot = library.dlpi_addr + offset;
  }
  void* const page = at<void>(page_of(slot));
  if (slot == 0 || mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) return false;
  *at<decltype(&allocate_aligned)>(slot) = allocate_aligned;
  if (slot < read_only_end) mprotect(page, 1, PROT_READ);
  return true;
}

}  // namespace

int wrap_aligned_allocation(std::string_view folder) {
  struct Search {
    std::string_view folder;
    int changed = 0;
  } search{folder};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* data) {
        auto& [folder, changed] = *static_cast<Search*>(data);
        changed += std::string_view(library->dlpi_name).starts_with(folder) && wrap_in(*library);
        return 0;
      },
      &search);
  return search.changed;
}

}  // namespace jaxconv::cpu

#else

int jaxconv::cpu::wrap_aligned_allocation(std::string_view /*folder*/) { return 0; }

#endif
