// What only sm_90a has: the copy engine (TMA) with its barriers, and warpgroups.
#pragma once

#include <cuda.h>

#include <ptx.cuh>

namespace jaxconv::cuda {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;

// Barriers in shared memory. A phase ends once all its arrivals and its expected bytes have come.

JAXCONV_DEVICE void create_barrier(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

// Shows this thread's new barriers to the copy engine. Other threads need a block barrier.
JAXCONV_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

JAXCONV_DEVICE void arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

JAXCONV_DEVICE void arrive_expecting(uint64_t* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Returns once the running phase's parity is not this one. A new barrier's is 0.
JAXCONV_DEVICE void wait_for_phase(uint64_t* barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra retry; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// The copy engine. One thread starts a copy, whose bytes count towards the barrier's phase. What
// is outside the array arrives as zeros. tensor_map.h describes the arrays.

#define JAXCONV_BULK_COPY(form, coordinates, ...)                      \
  asm volatile("cp.async.bulk.tensor." form                            \
               ".mbarrier::complete_tx::bytes [%0], [%1, " coordinates \
               ";" ::"r"(shared_address(to)),                          \
               "l"(&map), "r"(shared_address(barrier)), __VA_ARGS__    \
               : "memory")

JAXCONV_DEVICE void copy_box(void* to, const CUtensorMap& map, uint64_t* barrier, int column,
                             int row, int matrix) {
  JAXCONV_BULK_COPY("3d.shared::cluster.global", "{%3, %4, %5}], [%2]", "r"(column), "r"(row),
                    "r"(matrix));
}

// One tap of consecutive windows, the first of which starts at `at`. Of the three spatial axes, the
// map has the last `rank`.
JAXCONV_DEVICE void copy_windows(void* to, const CUtensorMap& map, uint64_t* barrier, int rank,
                                 int sample, const int (&at)[3], const int (&tap)[3], int channel) {
  const auto offset = [&](int axis) { return static_cast<uint16_t>(tap[axis]); };
  if (rank == 1) {
    JAXCONV_BULK_COPY("3d.shared::cluster.global.im2col", "{%3, %4, %5}], [%2], {%6}", "r"(channel),
                      "r"(at[2]), "r"(sample), "h"(offset(2)));
  } else if (rank == 2) {
    JAXCONV_BULK_COPY("4d.shared::cluster.global.im2col", "{%3, %4, %5, %6}], [%2], {%7, %8}",
                      "r"(channel), "r"(at[2]), "r"(at[1]), "r"(sample), "h"(offset(2)),
                      "h"(offset(1)));
  } else {
    JAXCONV_BULK_COPY("5d.shared::cluster.global.im2col",
                      "{%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}", "r"(channel), "r"(at[2]),
                      "r"(at[1]), "r"(at[0]), "r"(sample), "h"(offset(2)), "h"(offset(1)),
                      "h"(offset(0)));
  }
}

#undef JAXCONV_BULK_COPY

// Shows this thread's writes to shared memory to the copy engine. A barrier must follow it.
JAXCONV_DEVICE void publish_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts a copy to the array, as a group of its own. What is outside the array is dropped.
JAXCONV_DEVICE void store_box(const CUtensorMap& map, const void* from, int column, int row,
                              int matrix) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(shared_address(from)), "r"(column), "r"(row), "r"(matrix)
      : "memory");
}

// Waits until all of this thread's copies but the newest kPending have read their shared memory.
template <int kPending>
JAXCONV_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The reverse of load_matrices. The whole warp must call it.
JAXCONV_DEVICE void store_matrices(void* row, const uint32_t (&from)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

// Warpgroups. All four warps must call these.

// The shuffle shows the compiler that a warp agrees on it, so descriptors stay in uniform
// registers.
JAXCONV_DEVICE int warpgroup_index() {
  return __shfl_sync(0xffffffffU, thread_index() / kWarpgroupSize, 0);
}

// Barrier 0 is the block's.
JAXCONV_DEVICE void warpgroup_barrier() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + thread_index() / kWarpgroupSize) : "memory");
}

// Sets the registers per thread. One warpgroup's are there for the others to take.
template <int kRegisters>
JAXCONV_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
JAXCONV_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Keeps the compiler from moving uses of the sums across an instruction that does not name them.
template <int kCount>
JAXCONV_DEVICE void pin(float (&sums)[kCount]) {
  JAXCONV_UNROLL
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Goes between other uses of the sums and the multiplications that add to them.
template <int kCount>
JAXCONV_DEVICE void warpgroup_fence(float (&sums)[kCount]) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

JAXCONV_DEVICE void warpgroup_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all groups but the newest kPending. Sums in flight must not be touched.
template <int kPending, int kCount>
JAXCONV_DEVICE void warpgroup_wait(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(sums);
}

// clang-format off
#define JAXCONV_LIST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JAXCONV_LIST_64 JAXCONV_LIST_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JAXCONV_LIST_128 JAXCONV_LIST_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define JAXCONV_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define JAXCONV_SUMS_16(i) \
  JAXCONV_SUMS_4(i), JAXCONV_SUMS_4(i + 4), JAXCONV_SUMS_4(i + 8), JAXCONV_SUMS_4(i + 12)
#define JAXCONV_SUMS_32(i) JAXCONV_SUMS_16(i), JAXCONV_SUMS_16(i + 16)
#define JAXCONV_SUMS_64(i) JAXCONV_SUMS_32(i), JAXCONV_SUMS_32(i + 32)
#define JAXCONV_SUMS_128(i) JAXCONV_SUMS_64(i), JAXCONV_SUMS_64(i + 64)

// The ones mean: add to the sums, and negate neither operand.
#define JAXCONV_WGMMA(columns, count, depth, type, descriptors, transposes)                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k" #depth ".f32." type "." type   \
               " {" JAXCONV_LIST_##count "}, " descriptors ", 1, 1, 1" transposes ";"          \
               : JAXCONV_SUMS_##count(0)                                                       \
               : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB})                  \
               : "memory")
#define JAXCONV_WGMMA_OF(columns, count, descriptors, transposes)                              \
  if constexpr (kColumns == columns && std::is_same_v<T, BFloat16>)                            \
    JAXCONV_WGMMA(columns, count, 16, "bf16", descriptors, transposes);                        \
  if constexpr (kColumns == columns && std::is_same_v<T, Float16>)                             \
    JAXCONV_WGMMA(columns, count, 16, "f16", descriptors, transposes);                         \
  if constexpr (kColumns == columns && std::is_same_v<T, float>)                               \
    JAXCONV_WGMMA(columns, count, 8, "tf32", descriptors, "")
// clang-format on

// Starts sums += a * b, of 64 x kColumns results over 32 bytes of depth. a and b are descriptors,
// and a transposed operand has its results adjacent in memory. float stands for TF32.
template <class T, int kColumns, bool kTransposeA, bool kTransposeB>
JAXCONV_DEVICE void warpgroup_multiply(float* sums, uint64_t a, uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 128 || kColumns == 256);
  static_assert(sizeof(T) == 2 || !(kTransposeA || kTransposeB));
  JAXCONV_WGMMA_OF(64, 32, "%32, %33", ", %34, %35");
  JAXCONV_WGMMA_OF(128, 64, "%64, %65", ", %66, %67");
  JAXCONV_WGMMA_OF(256, 128, "%128, %129", ", %130, %131");
}

}  // namespace jaxconv::cuda
