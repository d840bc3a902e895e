// AMX's eight registers of 16 rows of one vector each, and what moves and multiplies them.
//
// `wide` has a twin in plain code, which follows Intel's description of each instruction.
#pragma once

#include "cpu/kernels/dot_products.h"
#include "cpu/kernels/kernels.h"

namespace jaxconv::cpu::JAXCONV_ISA::amx {

inline constexpr int kRegisters = 8;

#ifdef __AVX512F__

// GCC's intrinsics do not say which memory they read, and take no template's argument as a
// register.

JAXCONV_INLINE void configure() {
  struct alignas(64) Palette {
    uint8_t number = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[2 * kRegisters] = {};
    uint8_t rows[2 * kRegisters] = {};
  } palette;
  static_assert(sizeof palette == 64);
  for (int i = 0; i < kRegisters; ++i) {
    palette.row_bytes[i] = kVectorBytes;
    palette.rows[i] = kAmxSide;
  }
  asm volatile("ldtilecfg %0" : : "m"(palette));
}

JAXCONV_INLINE void release() { asm volatile("tilerelease"); }

template <int kTo>
JAXCONV_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "n"(kTo));
}

template <int kTo, class Acc>
JAXCONV_INLINE void load(const Acc* from, int64_t pitch) {
  asm volatile("tileloadd (%1,%2,4), %%tmm%c0" : : "n"(kTo), "r"(from), "r"(pitch) : "memory");
}

template <int kFrom, class Acc>
JAXCONV_INLINE void store(Acc* to, int64_t pitch) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,4)" : : "n"(kFrom), "r"(to), "r"(pitch) : "memory");
}

// sums[m][n] += the dot product of a[m][s] and b[s][n], for each s. Both sides are signed.
template <class Acc, int kSums, int kA, int kB>
JAXCONV_INLINE void add_product() {
  if constexpr (std::is_integral_v<Acc>) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kA), "n"(kB));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kA), "n"(kB));
  }
}

#else

struct Twin {
  bool is_configured;
  uint32_t words[kRegisters][kAmxSide][kAmxSide];
};

inline thread_local Twin twin;

inline auto& rows_of(int number) {
  if (!twin.is_configured) __builtin_trap();  // as the CPU does
  return twin.words[number];
}

inline void configure() { twin.is_configured = true; }
inline void release() { twin.is_configured = false; }

template <int kTo>
void zero() {
  for (auto& row : rows_of(kTo)) write(row, Words{});
}

template <int kTo, class Acc>
void load(const Acc* from, int64_t pitch) {
  for (int m = 0; m < kAmxSide; ++m) write(rows_of(kTo)[m], read<Words>(from + m * pitch));
}

template <int kFrom, class Acc>
void store(Acc* to, int64_t pitch) {
  for (int m = 0; m < kAmxSide; ++m) write(to + m * pitch, read<Words>(rows_of(kFrom)[m]));
}

template <class Acc, int kSums, int kA, int kB>
void add_product() {
  static_assert(kSums != kA && kSums != kB && kA != kB);
  for (int m = 0; m < kAmxSide; ++m) {
    Vector<Acc> row{};
    for (int s = 0; s < kAmxSide; ++s) {
      const auto a = reinterpret<Vector<Acc> >(broadcast(rows_of(kA)[m][s]));
      const auto b = read<Vector<Acc> >(rows_of(kB)[s]);
      if constexpr (std::is_integral_v<Acc>) {
        for (int bit = 0; bit < 32; bit += 8) row += (a << bit >> 24) * (b << bit >> 24);
      } else {
        row = add_dot_products(row, a, b);
      }
    }
    write(rows_of(kSums)[m], read<Vector<Acc> >(rows_of(kSums)[m]) + row);
  }
}

#endif

}  // namespace jaxconv::cpu::JAXCONV_ISA::amx
