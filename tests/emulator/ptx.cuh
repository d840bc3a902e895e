// cpp/cuda/ptx.cuh in plain C++, with checks.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

#include "block.h"
#include "collectives.h"
#include "core/scalar.h"
#include "cuda_runtime.h"
#include "tensor_core.h"

#define JAXCONV_DEVICE inline
#define JAXCONV_PARAMETER &  // NOLINT(bugprone-macro-parentheses)
#define JAXCONV_UNROLL
#define JAXCONV_UNROLL_TWICE
#define JAXCONV_NO_UNROLL

namespace jaxconv::cuda {

using emulator::Block;
using emulator::kWarpSize;

inline constexpr bool kHasAmpereInstructions = true;

inline int thread_index() { return Block::current().thread(); }
inline int block_index() { return Block::current().index(); }
inline int block_count() { return Block::current().count(); }

inline void block_barrier() { Block::current().meet_block(); }
inline void warp_barrier() {
  Block::current().meet_warp([](void* const* /*lanes*/) {}, nullptr);
}

template <class T>
T shuffle_xor(T value, int mask) {
  emulator::Shuffle operands{0, mask, 0};
  std::memcpy(&operands.own, &value, sizeof value);
  Block::current().meet_warp(emulator::shuffle, &operands);
  std::memcpy(&value, &operands.result, sizeof value);
  return value;
}

inline uint64_t clock_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <class T>
T gated(T value, T gate) {
  return value / (1 + std::exp(-gate));
}

inline float add(float a, float b) { return a + b; }
inline float subtract(float a, float b) { return a - b; }
inline float multiply(float a, float b) { return a * b; }
inline float multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
inline float divide(float a, float b) { return a / b; }
inline float either(bool condition, float yes, float no) { return condition ? yes : no; }

inline float maximum(float a, float b) {
  if (std::isunordered(a, b)) return NAN;
  return a > b || (a == b && std::signbit(b)) ? a : b;
}
inline float minimum(float a, float b) { return -maximum(-a, -b); }

// Conversions

template <class T>
auto to_accumulator(T value) {
  return widen(value);
}

template <class T>
float widen_half(uint32_t pair, bool high) {
  return widen(T{static_cast<uint16_t>(high ? pair >> 16U : pair)});
}

template <class T, class Acc>
T from_accumulator(Acc value) {
  return jaxconv::narrow<T>(value);
}

template <class T>
uint32_t narrow_pair(float low, float high) {
  return jaxconv::narrow<T>(low).bits | uint32_t{jaxconv::narrow<T>(high).bits} << 16U;
}

using emulator::kTf32Bits;
using emulator::round_to_tf32;

// Memory

inline void check_alignment(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % std::min<size_t>(bytes, 16) != 0) {
    Block::current().fail("misaligned address");
  }
}

inline void access_shared(const void* address, int bytes) {
  Block& block = Block::current();
  check_alignment(address, bytes);
  if (!block.shared().holds(address, bytes)) block.fail("an access is outside shared memory");
  block.shared().note_access(block.thread(), address, bytes);
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(Block::current().shared().data());
}

template <class V>
V load(const void* from) {
  check_alignment(from, sizeof(V));
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
void store(void* to, V value) {
  check_alignment(to, sizeof value);
  std::memcpy(to, &value, sizeof value);
  emulator::SharedMemory& shared = Block::current().shared();
  if (shared.holds(to, sizeof value)) shared.note_write(to, sizeof value, false);
}

template <class V>
void load_if(bool wanted, V& to, const void* from) {
  if (wanted) to = load<V>(from);
}

template <class V>
void store_if(bool wanted, void* to, V value) {
  if (wanted) store(to, value);
}

// It reads, so that the sanitizer sees an address outside the array.
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }

inline uint32_t shared_address(const void* pointer) {
  return Block::current().shared().address_of(pointer);
}

template <class V>
V kept(V value) {
  return value;
}

template <class T>
T* nth_line(T* first, int line, int pitch) {
  return first + int64_t{line} * pitch;
}

template <class V>
V load_shared(const void* from) {
  access_shared(from, sizeof(V));
  return load<V>(from);
}

template <int kBytes>
void copy_async(void* to, const void* from, bool valid) {
  access_shared(to, kBytes);
  check_alignment(from, kBytes);
  Block::current().shared().start_copy(thread_index(), to, valid ? from : nullptr, kBytes);
}

inline void commit_copies() { Block::current().shared().commit(thread_index()); }

template <int kPending>
void wait_for_copies() {
  Block::current().shared().wait(thread_index(), kPending);
}

// Tensor cores

template <bool kTransposed>
void load_matrices(uint32_t (&to)[4], const void* row) {
  access_shared(row, 16);
  emulator::MatrixLoad operands{row, kTransposed, to};
  Block::current().meet_warp(emulator::load_matrices, &operands);
}

template <class T>
void unpack(const uint32_t* registers, int count, float* values) {
  for (int i = 0; i < count; ++i) {
    if constexpr (sizeof(T) == 2) {
      *values++ = widen_half<T>(registers[i], false);
      *values++ = widen_half<T>(registers[i], true);
    } else {
      *values++ = reinterpret<float>(registers[i] & kTf32Bits);
    }
  }
}

template <class T>
void mma_16x8(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::Multiplication<float> operands{{}, {}, {c[0], c[1], c[2], c[3]}};
  const uint32_t b[] = {b0, b1};
  unpack<T>(a, 4, operands.a);
  unpack<T>(b, 2, operands.b);
  Block::current().meet_warp(
      sizeof(T) == 2 ? emulator::multiply_16x8x16 : emulator::multiply_16x8x8, &operands);
  std::copy_n(operands.c, 4, c);
}

inline void mma_8x8(double& c0, double& c1, double a, double b) {
  emulator::Multiplication<double> operands{{a}, {b}, {c0, c1}};
  Block::current().meet_warp(emulator::multiply_8x8x4, &operands);
  c0 = operands.c[0];
  c1 = operands.c[1];
}

}  // namespace jaxconv::cuda
