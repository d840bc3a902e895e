// wgmma: multiplications that run in the background, from shared memory into registers.
//
// From its issue to the wait that covers it, a multiplication's accumulators hold NaN, and neither
// they nor its operands may be written. Each function runs once per warp, and returns a fault or
// null.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "core/problem.h"
#include "descriptor.h"
#include "shared_memory.h"

namespace jaxconv::emulator {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;

class Warpgroups {
 public:
  // What one lane brings to an instruction.
  struct Operands {
    float* sums = nullptr;
    int count = 0;  // of sums
    uint64_t a = 0;
    uint64_t b = 0;
    bool a_transposed = false;
    bool b_transposed = false;
    DType type = DType::kFloat16;
    size_t pending_groups = 0;
  };
  using Lanes = Operands[kWarpSize];

  Warpgroups(const SharedMemory& shared, int threads)
      : shared_(shared), warps_(threads / kWarpSize) {}

  const char* fence(int warp, const Lanes& lanes);
  const char* multiply(int warp, const Lanes& lanes);
  const char* commit(int warp, const Lanes& lanes);
  const char* wait(int warp, const Lanes& lanes);
  const char* fault_at_exit() const;

 private:
  // One register of each lane.
  struct Accumulator {
    float* registers[kWarpSize];
    float values[kWarpSize];  // as of the last fence, plus the products since
    int in_flight = 0;
  };

  struct Multiplication {
    std::vector<Accumulator*> sums;
    std::vector<uint32_t> chunks;  // addresses of the 16-byte pieces that it reads
    uint64_t writes = 0;           // to them, at its issue
  };

  struct Warp {
    std::map<const float*, Accumulator> accumulators;  // by lane 0's register
    std::vector<Multiplication> uncommitted;
    std::deque<std::vector<Multiplication>> groups;
    std::vector<uint64_t> issued;  // descriptors
  };

  // Rows `first` onwards of an operand, as [depth][result]. A TF32 value leaves the next depth
  // zero.
  const char* read(const Descriptor& operand, DType type, int first, int count,
                   std::vector<float>& values, Multiplication& multiplication) const;
  uint64_t writes_to(const Multiplication& multiplication) const;

  const SharedMemory& shared_;
  std::vector<Warp> warps_;
};

}  // namespace jaxconv::emulator
