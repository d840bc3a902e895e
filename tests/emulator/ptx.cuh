// cpp/cuda/ptx.cuh in plain C++.
#pragma once

#include <cstring>

#include "block.h"
#include "cuda_runtime.h"

namespace jaxconv::cuda {

using emulator::kWarpSize;

inline int thread_index() { return emulator::Block::current().thread(); }
inline int block_index() { return emulator::Block::current().index(); }
inline int block_count() { return emulator::Block::current().count(); }

inline void block_barrier() { emulator::Block::current().meet_block(); }

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::Block::current().shared_memory());
}

template <class T>
T shuffle_xor(T value, int mask) {
  emulator::Block& block = emulator::Block::current();
  const int lane = block.thread() % kWarpSize;
  std::memcpy(block.warp_slot(lane), &value, sizeof value);
  block.meet_warp();
  std::memcpy(&value, block.warp_slot(lane ^ mask), sizeof value);
  block.meet_warp();
  return value;
}

}  // namespace jaxconv::cuda
