// Products of narrow types, in which each lane holds a word of several terms.
#pragma once

#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

template <class Acc>
#ifdef JAXCONV_NEON
inline constexpr bool kPacksTerms = sizeof(Acc) == 4;
#else
inline constexpr bool kPacksTerms =
    std::is_integral_v<Acc> ? kVectorBytes >= 32 : std::is_same_v<Acc, float> && kVectorBytes == 64;
#endif

// AVX2 has no dot product of bytes, so it multiplies the even and the odd ones apart.
#if JAXCONV_VECTOR_BYTES == 32 && !defined(__AVXVNNI__)
inline constexpr bool kSplitsBytes = true;
#else
inline constexpr bool kSplitsBytes = false;
#endif

#ifdef JAXCONV_NEON

inline constexpr bool kOffsetsBytes = false;

// The instructions take the word from a lane, so it needs no broadcast.
template <int kWords>
JAXCONV_INLINE float packed_words(const auto* at) {
  return read<float>(at);
}

JAXCONV_INLINE Floats add_dot_products(Floats sums, float a, Floats b) {
  asm("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sums) : "w"(b), "w"(a));
  return sums;
}

JAXCONV_INLINE Vector<int32_t> add_dot_products(Vector<int32_t> sums, float a, Vector<int32_t> b) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(b), "w"(a));
  return sums;
}

JAXCONV_INLINE Vector<int32_t> add_dot_products(Vector<int32_t> sums, Vector<int32_t> a,
                                                Vector<int32_t> b) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(b), "w"(a));
  return sums;
}

#else

// The instructions of x86 take one operand's bytes as unsigned.
inline constexpr bool kOffsetsBytes = true;

template <int kWords, class Acc>
JAXCONV_INLINE Vector<Acc> packed_words(const Acc* at) {
  constexpr uint32_t kSigns = std::is_integral_v<Acc> ? 0x80808080 : 0;
  return reinterpret<Vector<Acc>>(reinterpret<Words>(repeated<kWords>(at)) ^ kSigns);
}

// Each lane of a and b holds two bfloat16 values. Without the instruction, only tests come here.
JAXCONV_INLINE Floats add_dot_products(Floats sums, Floats a, Floats b) {
#if defined(__AVX512BF16__) && JAXCONV_VECTOR_BYTES == 64
  return _mm512_dpbf16_ps(sums, reinterpret<__m512bh>(a), reinterpret<__m512bh>(b));
#else
  const auto high = [](Floats v) { return reinterpret<Floats>(reinterpret<Words>(v) & ~0xffffU); };
  const auto low = [](Floats v) { return decode_bfloat16<Floats>(reinterpret<Words>(v)); };
  return sums + high(a) * high(b) + low(a) * low(b);
#endif
}

// Each lane holds four bytes: unsigned ones in a, and signed ones in b. Nothing saturates.
JAXCONV_INLINE Vector<int32_t> add_dot_products(Vector<int32_t> sums, Vector<int32_t> a,
                                                Vector<int32_t> b) {
#if defined(__AVX512VNNI__) && JAXCONV_VECTOR_BYTES == 64
  const auto raw = [](Vector<int32_t> v) { return reinterpret<__m512i>(v); };
  return reinterpret<Vector<int32_t>>(_mm512_dpbusd_epi32(raw(sums), raw(a), raw(b)));
#elif defined(__AVXVNNI__) && JAXCONV_VECTOR_BYTES == 32
  const auto raw = [](Vector<int32_t> v) { return reinterpret<__m256i>(v); };
  return reinterpret<Vector<int32_t>>(_mm256_dpbusd_avx_epi32(raw(sums), raw(a), raw(b)));
#elif defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  const auto dot = [](auto u, auto v) {
    return reinterpret<Vector<int32_t>>(
        _mm256_madd_epi16(reinterpret<__m256i>(u), reinterpret<__m256i>(v)));
  };
  const auto u = reinterpret<Vector<uint16_t>>(a);
  const auto v = reinterpret<Vector<int16_t>>(b);
  return sums + dot(u & 0xff, v << 8 >> 8) + dot(u >> 8, v >> 8);
#else
  for (int bit = 0; bit < 32; bit += 8) sums += (a >> bit & 0xff) * (b << (24 - bit) >> 24);
  return sums;
#endif
}

#endif

// Each lane gets a byte from each of four rows, which are `pitch` apart in the table.
JAXCONV_INLINE Vector<int32_t> load_four_rows(const void* const* rows, int64_t pitch, int64_t at) {
  const auto row = [&](int n) { return static_cast<const int8_t*>(rows[n * pitch]) + at; };
#if defined(__AVX512BW__) && JAXCONV_VECTOR_BYTES == 64
  const auto order = reinterpret<__m512i>(
      Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x01010101U);
  const auto spread = [&](int n) {
    return _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(row(n)));
  };
  __m512i words = _mm512_shuffle_epi8(spread(0), order);
  JAXCONV_UNROLL
  for (int n = 1; n < 4; ++n)
    words = _mm512_mask_shuffle_epi8(words, 0x1111111111111111U << n, spread(n), order);
  return reinterpret<Vector<int32_t>>(words);
#elif defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  const auto pairs = [&](int n) {
    return _mm256_unpacklo_epi8(_mm256_set1_epi64x(read<int64_t>(row(n))),
                                _mm256_set1_epi64x(read<int64_t>(row(n + 1))));
  };
  const __m256i upper = pairs(0);
  const __m256i lower = pairs(2);
  return reinterpret<Vector<int32_t>>(_mm256_blend_epi32(
      _mm256_unpacklo_epi16(upper, lower), _mm256_unpackhi_epi16(upper, lower), 0xf0));
#elif defined(JAXCONV_NEON)
  const auto word = [&](int n) { return read<uint32_t>(row(n)); };
  const uint8x16_t order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return reinterpret<Vector<int32_t>>(
      vqtbl1q_u8(reinterpret<uint8x16_t>(Words{word(0), word(1), word(2), word(3)}), order));
#else
  Words words{};
  for (int n = 0; n < 4; ++n) words |= reinterpret<Words>(load(row(n)) & 0xff) << 8 * n;
  return reinterpret<Vector<int32_t>>(words);
#endif
}

// x86 multiplies the 16-bit halves of a lane far sooner than the whole, and adds both products.
#if defined(__AVX2__)
inline constexpr bool kMultipliesHalves = true;

JAXCONV_INLINE Vector<int32_t> add_product(Vector<int32_t> sums, Vector<int32_t> a,
                                           Vector<int32_t> b) {
#if JAXCONV_VECTOR_BYTES == 64
  return sums + reinterpret<Vector<int32_t>>(
                    _mm512_madd_epi16(reinterpret<__m512i>(a), reinterpret<__m512i>(b)));
#else
  return sums + reinterpret<Vector<int32_t>>(
                    _mm256_madd_epi16(reinterpret<__m256i>(a), reinterpret<__m256i>(b)));
#endif
}
#else
inline constexpr bool kMultipliesHalves = false;
#endif

JAXCONV_INLINE auto add_product(auto sums, auto a, auto b) { return sums + a * b; }

}  // namespace jaxconv::cpu::JAXCONV_ISA
