// Redirects the calls that a loaded ELF library makes to the functions of other libraries.
#pragma once

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>

namespace jaxconv::cpu {

inline uintptr_t page_of(uintptr_t address) {
  return address & -static_cast<uintptr_t>(getpagesize());
}

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): ELF holds integers
}

class Imports {
 public:
  explicit Imports(const dl_phdr_info& library) : base_(library.dlpi_addr) {
    for (const ElfW(Phdr) & header : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
      const uintptr_t start = base_ + header.p_vaddr;
      if (header.p_type == PT_GNU_RELRO) read_only_end_ = page_of(start + header.p_memsz);
      // The loader makes the addresses absolute only in a section that it can write.
      if (header.p_type == PT_DYNAMIC && (header.p_flags & PF_W) != 0) read(at<ElfW(Dyn)>(start));
    }
  }

  // Returns whether the library imports that function, and now calls `replacement` for it.
  bool redirect(std::string_view name, void* replacement) const {
    bool is_redirected = false;
    for (const Table& table : {calls_, addresses_}) {
      for (const ElfW(Rela) & each : std::span(table.first, table.bytes / sizeof(ElfW(Rela)))) {
        const size_t symbol = ELF64_R_SYM(each.r_info);
        if (symbol == 0 || name != names_ + symbols_[symbol].st_name) continue;
        is_redirected |= overwrite(base_ + each.r_offset, replacement);
      }
    }
    return is_redirected;
  }

 private:
  struct Table {
    const ElfW(Rela) * first = nullptr;
    size_t bytes = 0;
  };

  void read(const ElfW(Dyn) * entry) {
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_SYMTAB) symbols_ = at<ElfW(Sym)>(entry->d_un.d_ptr);
      if (entry->d_tag == DT_STRTAB) names_ = at<char>(entry->d_un.d_ptr);
      if (entry->d_tag == DT_JMPREL) calls_.first = at<ElfW(Rela)>(entry->d_un.d_ptr);
      if (entry->d_tag == DT_PLTRELSZ) calls_.bytes = entry->d_un.d_val;
      if (entry->d_tag == DT_RELA) addresses_.first = at<ElfW(Rela)>(entry->d_un.d_ptr);
      if (entry->d_tag == DT_RELASZ) addresses_.bytes = entry->d_un.d_val;
    }
  }

  // Other threads may be calling through the slot.
  bool overwrite(uintptr_t slot, void* value) const {
    void* const page = at<void>(page_of(slot));
    if (mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) return false;
    std::atomic_ref(*at<void*>(slot)).store(value);
    if (slot < read_only_end_) mprotect(page, 1, PROT_READ);
    return true;
  }

  uintptr_t base_;
  uintptr_t read_only_end_ = 0;
  const ElfW(Sym) * symbols_ = nullptr;
  const char* names_ = nullptr;
  Table calls_;
  Table addresses_;
};

}  // namespace jaxconv::cpu
