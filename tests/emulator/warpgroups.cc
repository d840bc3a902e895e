#include "warpgroups.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/float16.h"
#include "fragments.h"
#include "tensor_core.h"

namespace jaxconv::emulator {
namespace {

constexpr int kDepth = 16;
constexpr int kWarpRows = 16;
constexpr uint32_t kInFlight = 0x7fc0dead;  // a NaN that no arithmetic on other values gives

uint32_t bits_of(float value) { return reinterpret<uint32_t>(value); }

float nth_value(const uint16_t* bits, int i, DType type) {
  if (type == DType::kBFloat16) return widen(BFloat16{bits[i]});
  if (type == DType::kFloat16) return widen(Float16{bits[i]});
  return i % 2 == 1 ? 0 : reinterpret<float>((bits[i] | uint32_t{bits[i + 1]} << 16U) & kTf32Bits);
}

}  // namespace

const char* Warpgroups::fence(int warp, const Lanes& lanes) {
  for (int i = 0; i < lanes[0].count; ++i) {
    Accumulator& sum = warps_[warp].accumulators[lanes[0].sums + i];
    for (int lane = 0; lane < kWarpSize && sum.in_flight == 0; ++lane) {
      sum.registers[lane] = lanes[lane].sums + i;
      sum.values[lane] = lanes[lane].sums[i];
    }
  }
  return nullptr;
}

const char* Warpgroups::read(const Descriptor& operand, DType type, int first, int count,
                             std::vector<float>& values, Multiplication& multiplication) const {
  if (!operand.is_modelled()) return "the emulator has only wgmma's 128-byte swizzle";
  values.resize(size_t{kDepth} * count);
  // A chunk is 8 neighbours along the results if the operand is transposed, and else along the
  // depth.
  constexpr int kChunk = SharedMemory::kChunkBytes / 2;
  const bool transposed = operand.is_transposed();
  for (int depth = 0; depth < kDepth; depth += transposed ? 1 : kChunk) {
    for (int result = 0; result < count; result += transposed ? kChunk : 1) {
      const uint32_t address = operand.address(first + result, depth);
      const void* chunk = shared_.pointer_to(address);
      if (!shared_.holds(chunk, SharedMemory::kChunkBytes))
        return "wgmma reads outside shared memory";
      if (!shared_.has_landed(address))
        return "wgmma reads shared memory before its copy's barrier";
      multiplication.chunks.push_back(address);
      uint16_t bits[kChunk];
      std::memcpy(bits, chunk, sizeof bits);
      for (int i = 0; i < kChunk; ++i) {
        values[depth * count + result + i * (transposed ? 1 : count)] = nth_value(bits, i, type);
      }
    }
  }
  return nullptr;
}

uint64_t Warpgroups::writes_to(const Multiplication& multiplication) const {
  uint64_t writes = 0;
  for (const uint32_t chunk : multiplication.chunks) writes += shared_.writes_to(chunk);
  return writes;
}

const char* Warpgroups::multiply(int warp, const Lanes& lanes) {
  const Operands& first = lanes[0];
  if (!std::ranges::all_of(
          lanes, [&](const Operands& lane) { return lane.a == first.a && lane.b == first.b; })) {
    return "the lanes of a warp gave wgmma different descriptors";
  }
  Warp& own = warps_[warp];
  own.issued.insert(own.issued.end(), {first.a, first.b});

  // The product can be formed now, because the wait makes sure that its operands did not change.
  const int columns = 2 * first.count;
  Multiplication multiplication;
  std::vector<float> a;
  std::vector<float> b;
  const char* fault = read({first.a, first.a_transposed}, first.type, warp % 4 * kWarpRows,
                           kWarpRows, a, multiplication);
  if (!fault)
    fault = read({first.b, first.b_transposed}, first.type, 0, columns, b, multiplication);
  if (fault) return fault;
  multiplication.writes = writes_to(multiplication);
  std::vector<double> product(size_t{kWarpRows} * columns);
  for (int m = 0; m < kWarpRows; ++m) {
    for (int k = 0; k < kDepth; ++k) {
      for (int n = 0; n < columns; ++n)
        product[m * columns + n] += double{a[k * kWarpRows + m]} * b[k * columns + n];
    }
  }

  constexpr const char* kUnfenced = "wgmma needs a wgmma.fence after its accumulators are written";
  for (int i = 0; i < first.count; ++i) {
    const auto found = own.accumulators.find(first.sums + i);
    if (found == own.accumulators.end()) return kUnfenced;
    Accumulator& sum = found->second;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      if (sum.in_flight == 0) {
        const float held = std::exchange(*sum.registers[lane], reinterpret<float>(kInFlight));
        if (bits_of(held) != bits_of(sum.values[lane])) return kUnfenced;
      }
      const Cell cell = warpgroup_fragment(lane, i);
      sum.values[lane] = accumulated(sum.values[lane], product[cell.row * columns + cell.column]);
    }
    ++sum.in_flight;
    multiplication.sums.push_back(&sum);
  }
  own.uncommitted.push_back(std::move(multiplication));
  return nullptr;
}

const char* Warpgroups::commit(int warp, const Lanes& /*lanes*/) {
  warps_[warp].groups.push_back(std::exchange(warps_[warp].uncommitted, {}));
  return nullptr;
}

const char* Warpgroups::wait(int warp, const Lanes& lanes) {
  for (auto& groups = warps_[warp].groups; groups.size() > lanes[0].pending_groups;
       groups.pop_front()) {
    for (const Multiplication& multiplication : groups.front()) {
      if (writes_to(multiplication) != multiplication.writes) {
        return "shared memory was written while a wgmma was reading it";
      }
      for (Accumulator* sum : multiplication.sums) {
        if (--sum->in_flight > 0) continue;
        for (int lane = 0; lane < kWarpSize; ++lane) {
          if (bits_of(std::exchange(*sum->registers[lane], sum->values[lane])) != kInFlight) {
            return "an accumulator was written while its wgmma was in flight";
          }
        }
      }
    }
  }
  return nullptr;
}

const char* Warpgroups::fault_at_exit() const {
  for (size_t index = 0; index < warps_.size(); ++index) {
    const Warp& warp = warps_[index];
    if (!warp.uncommitted.empty() ||
        !std::ranges::all_of(warp.groups, &std::vector<Multiplication>::empty)) {
      return "a warp ended with a wgmma in flight";
    }
    const size_t last = index | 3U;
    if (last < warps_.size() ? warp.issued != warps_[last].issued : !warp.issued.empty()) {
      return "the four warps of a warpgroup did not issue the same wgmmas";
    }
  }
  return nullptr;
}

}  // namespace jaxconv::emulator
