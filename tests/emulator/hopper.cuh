// cpp/cuda/hopper.cuh in plain C++, with checks.
#pragma once

#include <ptx.cuh>

#include "cuda.h"

namespace jaxconv::cuda {

using emulator::kWarpgroupSize;

inline void fail_on(const char* fault) {
  if (fault) Block::current().fail(fault);
}

// Barriers

inline void create_barrier(uint64_t* barrier, int arrivals) {
  check_alignment(barrier, sizeof *barrier);
  fail_on(Block::current().barriers().create(barrier, arrivals));
}

inline void publish_barriers() { Block::current().barriers().publish(); }
inline void arrive(uint64_t* barrier) { fail_on(Block::current().barriers().arrive(barrier, 0)); }

inline void arrive_expecting(uint64_t* barrier, int bytes) {
  fail_on(Block::current().barriers().arrive(barrier, bytes));
}

inline void wait_for_phase(uint64_t* barrier, unsigned parity) {
  Block::current().wait_for_phase(barrier, parity);
}

// The copy engine

inline void copy_box(void* to, const CUtensorMap& map, uint64_t* barrier, int column, int row,
                     int matrix) {
  fail_on(Block::current().barriers().start_copy(barrier, to,
                                                 emulator::read_box(map, {column, row, matrix})));
}

inline void copy_windows(void* to, const CUtensorMap& map, uint64_t* barrier, int rank, int sample,
                         const int (&at)[3], const int (&tap)[3], int channel) {
  emulator::Coordinates start{channel};
  emulator::Coordinates offsets{};
  for (int i = 1; i <= rank; ++i) {
    start[i] = at[3 - i];
    offsets[i] = tap[3 - i];
  }
  start[rank + 1] = sample;
  fail_on(Block::current().barriers().start_copy(
      barrier, to, emulator::read_windows(map, rank + 2, start, offsets)));
}

inline void publish_writes() { Block::current().stores().publish(thread_index()); }

inline void store_box(const CUtensorMap& map, const void* from, int column, int row, int matrix) {
  fail_on(Block::current().stores().start(thread_index(), map, from, {column, row, matrix}));
}

template <int kPending>
void wait_for_stores() {
  Block::current().stores().wait(thread_index(), kPending);
}

inline void store_matrices(void* row, const uint32_t (&from)[4]) {
  access_shared(row, 16);
  Block::current().stores().note_write(thread_index());
  emulator::MatrixStore operands{row, from};
  Block::current().meet_warp(emulator::store_matrices, &operands);
}

// Warpgroups

template <auto kInstruction>
void issue(const emulator::Warpgroups::Operands& operands) {
  struct Lane {
    emulator::Warpgroups::Operands operands;
    int warp;
    const char* fault;
  };
  Lane own{operands, thread_index() / kWarpSize, nullptr};
  Block::current().meet_warp(
      [](void* const* lanes) {
        emulator::Warpgroups::Lanes all;
        for (int i = 0; i < kWarpSize; ++i) all[i] = static_cast<Lane*>(lanes[i])->operands;
        Lane& first = *static_cast<Lane*>(lanes[0]);
        first.fault = (Block::current().warpgroups().*kInstruction)(first.warp, all);
      },
      &own);
  fail_on(own.fault);
}

inline int warpgroup_index() { return thread_index() / kWarpgroupSize; }

inline void warpgroup_barrier() { Block::current().meet_warpgroup(); }

template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}

template <int kCount>
void warpgroup_fence(float (&sums)[kCount]) {
  issue<&emulator::Warpgroups::fence>({.sums = sums, .count = kCount});
}

inline void warpgroup_commit() { issue<&emulator::Warpgroups::commit>({}); }

template <int kPending, int kCount>
void warpgroup_wait(float (& /*sums*/)[kCount]) {
  issue<&emulator::Warpgroups::wait>({.pending_groups = kPending});
}

template <class T, int kColumns, bool kTransposeA, bool kTransposeB>
void warpgroup_multiply(float* sums, uint64_t a, uint64_t b) {
  constexpr DType kType = sizeof(T) == 4                ? DType::kFloat32
                          : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                                        : DType::kFloat16;
  issue<&emulator::Warpgroups::multiply>(
      {sums, kColumns / 2, a, b, kTransposeA, kTransposeB, kType});
}

}  // namespace jaxconv::cuda
