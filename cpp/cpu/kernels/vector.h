// The vector type of one instruction set, with loads and stores that convert.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __F16C__
#include <immintrin.h>
#elif defined(JAXCONV_NEON)
#include <arm_neon.h>
// GCC has the dot products only from Armv8.2, and the other kernels must run on Armv8.0. So those
// are written in assembly, and only the assembler is told.
#ifndef __clang__
asm(".arch armv8.2-a+dotprod+bf16");
#endif
#endif

#include "core/float16.h"

// Register arrays stay in registers only if every loop over them is unrolled.
#ifdef JAXCONV_ONLY_FOR_TESTS
#define JAXCONV_UNROLL
#else
#define JAXCONV_UNROLL _Pragma("GCC unroll 32")
#endif
#define JAXCONV_INLINE [[gnu::always_inline]] inline

namespace jaxconv::cpu::JAXCONV_ISA {

inline constexpr int kVectorBytes = JAXCONV_VECTOR_BYTES;

template <class T, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(T) * kCount)]] = T;
};

template <class Acc>
inline constexpr int kLanes = kVectorBytes / sizeof(Acc);

template <class T, int kCount = kLanes<T>>
using Vector = typename VectorOf<T, kCount>::Type;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using HalfWords = Vector<uint16_t, kLanes<float>>;

template <class V>
JAXCONV_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
JAXCONV_INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Loads from opaque pointers compile to base + index, with no address arithmetic in a tile's loop.
template <class T>
JAXCONV_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Keeps the compiler from loading a value again for each of its uses.
template <class V>
JAXCONV_INLINE V in_register(V value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// The bits of that many elements of any type.
template <class T, int kCount>
using Bits = Vector<uint16_t, kCount * sizeof(T) / 2>;

// Subtracting zero changes no value, so it compiles to a plain broadcast. Adding zero would not.
template <class Acc>
JAXCONV_INLINE Vector<Acc> broadcast(Acc value) {
  return value - Vector<Acc>{};
}

// One element in every lane, or two in turn.
template <int kCount, class Acc>
JAXCONV_INLINE Vector<Acc> repeated(const Acc* from) {
  if constexpr (kCount == 1) {
    return broadcast(*from);
  } else {
    return reinterpret<Vector<Acc>>(broadcast(read<uint64_t>(from)));
  }
}

template <class Acc>
JAXCONV_INLINE auto load(const Acc* from) {
  return read<Vector<Acc>>(from);
}

template <class Acc, class V>
JAXCONV_INLINE void store(Acc* to, V value) {
  static_assert(std::is_same_v<V, Vector<Acc>>);
  write(to, value);
}

// GCC would convert the narrow types in halves or lane by lane, at several times the cost.
JAXCONV_INLINE Vector<int32_t> load(const int8_t* from) {
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
  return reinterpret<Vector<int32_t>>(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
#elif defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  return reinterpret<Vector<int32_t>>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#elif defined(JAXCONV_NEON)
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(read<uint32_t>(from))))));
#else
  return __builtin_convertvector(read<Vector<int8_t, kLanes<int32_t>>>(from), Vector<int32_t>);
#endif
}

JAXCONV_INLINE Vector<int32_t> load(const uint8_t* from) {
  return load(reinterpret_cast<const int8_t*>(from)) & 0xff;
}

template <class T>
JAXCONV_INLINE void store_low_parts(T* to, Vector<int32_t> values) {
#if defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  if constexpr (sizeof(T) == 1) {
    const __m256i halves =
        _mm256_shuffle_epi8(reinterpret<__m256i>(values), _mm256_set1_epi32(0x0c080400));
    const __m256i joined =
        _mm256_permutevar8x32_epi32(halves, _mm256_set1_epi64x(int64_t{4} << 32));
    return _mm_storeu_si64(to, _mm256_castsi256_si128(joined));
  }
#elif defined(JAXCONV_NEON)
  if constexpr (sizeof(T) == 1) {
    const int16x4_t halves = vmovn_s32(values);
    return write(to, vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves)))[0]);
  }
#endif
  write(to, __builtin_convertvector(values, Vector<T, kLanes<int32_t>>));
}

JAXCONV_INLINE Words load_words(const void* from) {
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
  return reinterpret<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from)));
#elif defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  return reinterpret<Words>(_mm256_cvtepu16_epi32(read<__m128i>(from)));
#elif defined(JAXCONV_NEON)
  return vmovl_u16(read<HalfWords>(from));
#else
  return __builtin_convertvector(read<HalfWords>(from), Words);
#endif
}

// Each word must fit 16 bits.
JAXCONV_INLINE void store_half_words(void* to, Words words) {
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
  write(to, _mm512_maskz_cvtepi32_epi16(0xffff, reinterpret<__m512i>(words)));
#elif defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  const auto both = reinterpret<__m256i>(words);
  write(to, _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#elif defined(JAXCONV_NEON)
  write(to, vmovn_u32(words));
#else
  write(to, __builtin_convertvector(words, HalfWords));
#endif
}

JAXCONV_INLINE Floats load(const BFloat16* from) {
#ifdef JAXCONV_NEON
  return reinterpret<Floats>(vshll_n_u16(read<HalfWords>(from), 16));
#else
  return decode_bfloat16<Floats>(load_words(from));
#endif
}

JAXCONV_INLINE void store(BFloat16* to, Floats value) {
  store_half_words(to, encode_bfloat16<Words>(value));
}

JAXCONV_INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__F16C__) && JAXCONV_VECTOR_BYTES == 32
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(JAXCONV_NEON)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  return decode_float16<Floats>(load_words(from));
#endif
}

JAXCONV_INLINE void store(Float16* to, Floats value) {
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
  write(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__) && JAXCONV_VECTOR_BYTES == 32
  write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(JAXCONV_NEON)
  write(to, vcvt_f16_f32(value));
#else
  store_half_words(to, encode_float16<Words>(value));
#endif
}

JAXCONV_INLINE void store(int8_t* to, Vector<int32_t> value) { store_low_parts(to, value); }

// For a CPU with bfloat16 dot products, which also rounds to that type in one instruction.
JAXCONV_INLINE void store_as_with_pairs(auto* to, auto value) { store(to, value); }

#if defined(__AVX512BF16__) && JAXCONV_VECTOR_BYTES == 64
JAXCONV_INLINE void store_as_with_pairs(BFloat16* to, Floats value) {
  write(to, _mm512_maskz_cvtneps_pbh(0xffff, value));
}
#elif defined(JAXCONV_NEON)
JAXCONV_INLINE void store_as_with_pairs(BFloat16* to, Floats value) {
  HalfWords rounded;
  asm volatile("bfcvtn %0.4h, %1.4s" : "=w"(rounded) : "w"(value));
  write(to, rounded);
}
#endif

// As many integers as Vector<Acc> has lanes.
template <class Acc>
using Indices = decltype(Vector<Acc>{} < 0);

// Lane i becomes lane order[i] of a, and then b.
template <class V, class Order>
JAXCONV_INLINE V shuffle(V a, V b, Order order) {
#if __has_builtin(__builtin_shuffle)
  return __builtin_shuffle(a, b, order);
#else
  constexpr int kCount = sizeof(V) / sizeof(a[0]);
  V picked{};
  for (int i = 0; i < kCount; ++i) picked[i] = (order[i] < kCount ? a : b)[order[i] % kCount];
  return picked;
#endif
}

template <class V, class Order>
JAXCONV_INLINE V shuffle(V a, Order order) {
#if __has_builtin(__builtin_shuffle)
  return __builtin_shuffle(a, order);
#else
  return shuffle(a, a, order);
#endif
}

// Copies fewer than kLimit elements in pieces of constant size, which beats a call to memcpy.
template <int kLimit, class T>
JAXCONV_INLINE void copy_few(const T* from, T* to, int64_t count) {
  JAXCONV_UNROLL
  for (int piece = kLimit / 2; piece > 0; piece /= 2) {
    if ((count & piece) == 0) continue;
    __builtin_memcpy(to, from, piece * sizeof(T));
    from += piece;
    to += piece;
  }
}

// `read_first` and `write_first` touch only the first `count` elements. Without masks, that must be
// fewer than all.
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
inline constexpr bool kHasMasks = true;

template <class V, class T>
JAXCONV_INLINE V read_first(const T* from, int64_t count) {
  const uint32_t mask = (uint64_t{1} << count * sizeof(T) / 2) - 1;
  const __m512i bits = _mm512_maskz_loadu_epi16(mask, from);
  return read<V>(&bits);
}

template <class V, class T>
JAXCONV_INLINE void write_first(T* to, V value, int64_t count) {
  const uint32_t mask = (uint64_t{1} << (sizeof(T) == 1 ? count : count * sizeof(T) / 2)) - 1;
  if constexpr (sizeof(T) == 1) {
    _mm_mask_storeu_epi8(to, mask, read<__m128i>(&value));
  } else if constexpr (sizeof(V) == 32) {
    _mm256_mask_storeu_epi16(to, mask, read<__m256i>(&value));
  } else {
    _mm512_mask_storeu_epi16(to, mask, read<__m512i>(&value));
  }
}
#else
inline constexpr bool kHasMasks = false;

template <class V, class T>
JAXCONV_INLINE V read_first(const T* from, int64_t count) {
  T padded[sizeof(V) / sizeof(T)] = {};
  copy_few<sizeof(V) / sizeof(T)>(from, padded, count);
  return read<V>(padded);
}

template <class V, class T>
JAXCONV_INLINE void write_first(T* to, V value, int64_t count) {
  T all[sizeof(V) / sizeof(T)];
  write(all, value);
  copy_few<sizeof(V) / sizeof(T)>(all, to, count);
}
#endif

// Taking the halves through memory would make GCC keep a tile's sums there, all through its loop.
template <class Acc, int... kLane>
JAXCONV_INLINE auto sum_of_halves(auto value, std::integer_sequence<int, kLane...> /*half*/) {
  using Half = Vector<Acc, sizeof...(kLane)>;
  return Half{value[kLane]...} + Half{value[sizeof...(kLane) + kLane]...};
}

template <class Acc, int kCount = kLanes<Acc>>
JAXCONV_INLINE Acc sum_of_lanes(Vector<Acc, kCount> value) {
  if constexpr (kCount == 2) {
    return value[0] + value[1];
  } else {
    constexpr auto kHalf = std::make_integer_sequence<int, kCount / 2>{};
    return sum_of_lanes<Acc, kCount / 2>(sum_of_halves<Acc>(value, kHalf));
  }
}

// GCC would compare and blend. These instructions give their second operand if that is NaN.
JAXCONV_INLINE Floats at_least(float limit, Floats z) {
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
  return _mm512_maskz_max_ps(0xffff, broadcast(limit), z);
#elif defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  return _mm256_max_ps(broadcast(limit), z);
#else
  return z < limit ? broadcast(limit) : z;
#endif
}

JAXCONV_INLINE Floats at_most(float limit, Floats z) {
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
  return _mm512_maskz_min_ps(0xffff, broadcast(limit), z);
#elif defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  return _mm256_min_ps(broadcast(limit), z);
#else
  return limit < z ? broadcast(limit) : z;
#endif
}

JAXCONV_INLINE Floats magnitude(Floats z) {
  return reinterpret<Floats>(reinterpret<Words>(z) & 0x7fffffffU);
}

// The maximum of two zeros is the first one, but ReLU's must be the positive one.
JAXCONV_INLINE Floats relu(Floats value) { return magnitude(at_least(0, value)); }
JAXCONV_INLINE Floats capped(Floats value) { return at_most(6, value); }

// Also for scalars. NaN stays.
template <class V>
JAXCONV_INLINE V relu(V value) {
  return value <= V{} ? V{} : value;
}

template <class V>
JAXCONV_INLINE V leaky_relu(V value, auto leak) {
  return value >= V{} ? value : leak * value;
}

// The upper bound of ReLU6, likewise.
template <class V>
JAXCONV_INLINE V capped(V value) {
  const V six = V{} + 6;
  return six < value ? six : value;
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
