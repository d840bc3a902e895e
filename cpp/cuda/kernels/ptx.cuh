// With hopper.cuh, everything that kernels ask of the hardware. The emulator has files of the same
// names, in plain C++, so nothing else may use CUDA's built-ins or inline assembly.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "core/float16.h"

#define JAXCONV_DEVICE __device__ __forceinline__
#define JAXCONV_PARAMETER __grid_constant__  // follows the type of a generated kernel's parameter
#define JAXCONV_UNROLL _Pragma("unroll")
#define JAXCONV_UNROLL_TWICE _Pragma("unroll 2")
#define JAXCONV_NO_UNROLL _Pragma("unroll 1")

namespace jaxconv::cuda {

inline constexpr int kWarpSize = 32;

// Compute capability 8.0 brought cp.async, and mma for every type that we use.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool kHasAmpereInstructions = false;
#else
inline constexpr bool kHasAmpereInstructions = true;
#endif

// Unless the compiler knows that it is not negative, each division of it takes four instructions.
JAXCONV_DEVICE int thread_index() { return static_cast<int>(threadIdx.x & 0x3ffU); }
JAXCONV_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
JAXCONV_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

JAXCONV_DEVICE void block_barrier() { __syncthreads(); }
JAXCONV_DEVICE void warp_barrier() { __syncwarp(); }

// The value of the lane whose number differs by `mask`. The whole warp must call it.
template <class T>
JAXCONV_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffffU, value, mask);
}

JAXCONV_DEVICE uint64_t clock_nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// value / (1 + exp(-gate)), within a few units in the last place.
JAXCONV_DEVICE float gated(float value, float gate) { return __fdividef(value, 1 + __expf(-gate)); }
JAXCONV_DEVICE double gated(double value, double gate) { return value / (1 + exp(-gate)); }

// The compiler joins none of these to another, so a value has the same bits in every kernel.
JAXCONV_DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
JAXCONV_DEVICE float subtract(float a, float b) { return __fsub_rn(a, b); }
JAXCONV_DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
JAXCONV_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }

// Within two units in the last place, as XLA's is.
JAXCONV_DEVICE float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// One instruction. Left to itself, the compiler makes branches of nested choices.
JAXCONV_DEVICE float either(bool condition, float yes, float no) {
  float chosen;
  asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; selp.f32 %0, %1, %2, p; }"
      : "=f"(chosen)
      : "f"(yes), "f"(no), "r"(static_cast<int>(condition)));
  return chosen;
}

// These two keep NaN, and take -0 to be less than 0.
JAXCONV_DEVICE float maximum(float a, float b) {
  if constexpr (!kHasAmpereInstructions) return either(a == a && b == b, fmaxf(a, b), a + b);
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
JAXCONV_DEVICE float minimum(float a, float b) {
  if constexpr (!kHasAmpereInstructions) return either(a == a && b == b, fminf(a, b), a + b);
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Conversions

template <class T>
JAXCONV_DEVICE auto to_accumulator(T value) {
  if constexpr (std::is_same_v<T, Float16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
  } else {
    return widen(value);
  }
}

// One of the two 16-bit values in a register.
template <class T>
JAXCONV_DEVICE float widen_half(uint32_t pair, bool high) {
  if constexpr (std::is_same_v<T, Float16>) {
    Float16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0].bits), "=h"(halves[1].bits) : "r"(pair));
    return to_accumulator(halves[high]);
  } else {
    return __uint_as_float(high ? pair & 0xffff0000U : pair << 16U);
  }
}

template <class T, class Acc>
JAXCONV_DEVICE T from_accumulator(Acc value) {
  T narrow;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  } else if constexpr (!std::is_same_v<T, BFloat16>) {
    narrow = static_cast<T>(value);
  } else if constexpr (kHasAmpereInstructions) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  } else {
    narrow.bits = static_cast<uint16_t>(encode_bfloat16<uint32_t>(value));
  }
  return narrow;
}

// Two results in one register, the first in its low half.
template <class T>
JAXCONV_DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (!kHasAmpereInstructions) {
    pair = from_accumulator<T>(low).bits | uint32_t{from_accumulator<T>(high).bits} << 16U;
  } else if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Rounds the bits of a float32 to nearest. The tensor cores would truncate them.
JAXCONV_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  uint32_t rounded;
#if __CUDA_ARCH__ >= 900  // where this is one instruction, and the other is several
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#endif
  return rounded;
}

// Memory. Each access must be aligned to its size, up to 16 bytes.

template <class T>
JAXCONV_DEVICE T* shared_memory() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
}

// As one built-in type, the access cannot be split into its elements.
template <int kBytes>
using Word = std::conditional_t<
    kBytes >= 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <class V>
struct Words {
  static constexpr int kCount = sizeof(V) / sizeof(Word<sizeof(V)>);
  Word<sizeof(V)> words[kCount];
};

template <class V>
JAXCONV_DEVICE V load(const void* from) {
  Words<V> value;
  JAXCONV_UNROLL
  for (int i = 0; i < value.kCount; ++i) {
    value.words[i] = static_cast<const Word<sizeof(V)>*>(from)[i];
  }
  return reinterpret<V>(value);
}

template <class V>
JAXCONV_DEVICE void store(void* to, V value) {
  const auto bits = reinterpret<Words<V>>(value);
  JAXCONV_UNROLL
  for (int i = 0; i < bits.kCount; ++i) static_cast<Word<sizeof(V)>*>(to)[i] = bits.words[i];
}

// 4, 8 or 16 bytes from global memory. The compiler's own would be a branch around the address.
template <class V>
JAXCONV_DEVICE void load_if(bool wanted, V& to, const void* from) {
  auto word = reinterpret<Word<sizeof(V)>>(to);
  if constexpr (sizeof(V) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.b32 %0, [%2]; }"
                 : "+r"(word)
                 : "r"(static_cast<int>(wanted)), "l"(from));
  } else if constexpr (sizeof(V) == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%5]; }"
        : "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w)
        : "r"(static_cast<int>(wanted)), "l"(from));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.v2.b32 {%0, %1}, [%3]; }"
                 : "+r"(word.x), "+r"(word.y)
                 : "r"(static_cast<int>(wanted)), "l"(from));
  }
  to = reinterpret<V>(word);
}

// Likewise to global memory, of any size.
template <class V>
JAXCONV_DEVICE void store_if(bool wanted, void* to, V value) {
  if constexpr (sizeof(V) == 8) {
    const auto word = reinterpret<uint2>(value);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
            static_cast<int>(wanted)),
        "l"(to), "r"(word.x), "r"(word.y));
  } else if constexpr (sizeof(V) == 16) {
    const auto word = reinterpret<uint4>(value);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            static_cast<int>(wanted)),
        "l"(to), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
  } else if (wanted) {
    store(to, value);
  }
}

// Brings its line into L2.
JAXCONV_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The same value, of which the compiler no longer knows the origin. So it keeps it in registers,
// and does not work it out again in every turn of a loop.
template <class V>
JAXCONV_DEVICE V kept(V value) {
  struct Registers {
    uint32_t at[sizeof(V) / 4];
  };
  auto registers = reinterpret<Registers>(value);
  JAXCONV_UNROLL
  for (uint32_t& each : registers.at) asm volatile("" : "+r"(each));
  return reinterpret<V>(registers);
}

// Line `line` of a global array whose lines are `pitch` elements apart. Left to itself, the
// compiler spreads this one multiply-add over six instructions.
template <class T>
JAXCONV_DEVICE T* nth_line(T* first, int line, int pitch) {
  T* address;
  asm("mad.wide.s32 %0, %1, %2, %3;"
      : "=l"(address)
      : "r"(line), "r"(pitch * static_cast<int>(sizeof(T))), "l"(first));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The whole warp must call it, so that the emulator can count its bank conflicts.
template <class V>
JAXCONV_DEVICE V load_shared(const void* from) {
  return load<V>(from);
}

JAXCONV_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Copies from global to shared memory, or writes zeros without reading unless `valid`. The bytes
// are there once their group has been waited for; other threads also need a barrier after that.
template <int kBytes>
JAXCONV_DEVICE void copy_async(void* to, const void* from, bool valid) {
  if constexpr (!kHasAmpereInstructions || kBytes < 4) {
    *static_cast<Word<kBytes>*>(to) = valid ? load<Word<kBytes>>(from) : Word<kBytes>{};
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(kBytes), "r"(valid ? kBytes : 0)
                 : "memory");
  }
}

JAXCONV_DEVICE void commit_copies() {
  if constexpr (kHasAmpereInstructions) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
JAXCONV_DEVICE void wait_for_copies() {
  if constexpr (kHasAmpereInstructions) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  }
}

// Tensor cores. The whole warp must call these; tests/emulator/fragments.h has their layouts.

// Four 8x8 matrices of 16-bit values. Lane 8 * i + r gives the address of row r of matrix i.
template <bool kTransposed>
JAXCONV_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

#define JAXCONV_MMA(shape_and_types)                                              \
  asm volatile("mma.sync.aligned." shape_and_types                                \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// c += a * b, of 16 x 8 results over 32 bytes of depth. float stands for TF32.
template <class T>
JAXCONV_DEVICE void mma_16x8(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, Float16>) {
    JAXCONV_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    JAXCONV_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    JAXCONV_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

#undef JAXCONV_MMA

// c += a * b, of 8 x 8 results over a depth of 4.
JAXCONV_DEVICE void mma_8x8(double& c0, double& c1, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(c0), "+d"(c1)
               : "d"(a), "d"(b));
}

}  // namespace jaxconv::cuda
