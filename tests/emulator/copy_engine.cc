#include "copy_engine.h"

#include <cstring>
#include <string_view>

#include "cuda.h"
#include "cuda_runtime.h"
#include "tensor_core.h"

namespace jaxconv::emulator {
namespace {

int coordinate_bits(int rank) { return rank == 3 ? 16 : rank == 4 ? 8 : 5; }

void append_row(const TensorMap& map, const Coordinates& at, Rows& rows) {
  const size_t start = rows.bytes.size();
  rows.bytes.resize(start + kRowBytes);
  const uint8_t* line = map.data;
  for (int i = 1; i < map.rank; ++i) {
    if (at[i] < 0 || at[i] >= map.extents[i]) return;
    line += at[i] * map.pitches[i];
  }
  if (at[0] * map.element_bytes % 16 != 0) rows.fault = "a copy does not start on 16 bytes";
  for (int64_t n = 0; n < kRowBytes / map.element_bytes && at[0] + n < map.extents[0]; ++n) {
    uint32_t bits = 0;
    std::memcpy(&bits, line + (at[0] + n) * map.element_bytes, map.element_bytes);
    if (map.element_bytes == 4) bits = round_to_tf32(bits);
    std::memcpy(&rows.bytes[start + n * map.element_bytes], &bits, map.element_bytes);
  }
}

// False if the driver would refuse them.
bool describe(TensorMap& map, CUtensorMapDataType type, cuuint32_t rank, void* data,
              const cuuint64_t* extents, const cuuint64_t* pitches, cuuint32_t columns) {
  map.data = static_cast<const uint8_t*>(data);
  map.rank = static_cast<int>(rank);
  map.element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4;
  bool valid =
      reinterpret_cast<uintptr_t>(data) % 16 == 0 && columns * map.element_bytes == kRowBytes;
  for (size_t i = 0; i < rank; ++i) {
    map.extents[i] = static_cast<int64_t>(extents[i]);
    map.pitches[i] = i == 0 ? 0 : static_cast<int64_t>(pitches[i - 1]);
    valid &= extents[i] >= 1 && extents[i] <= 1ULL << 32 && map.pitches[i] % 16 == 0 &&
             map.pitches[i] < 1LL << 40;
  }
  return valid;
}

}  // namespace

Rows read_box(const TensorMap& map, Coordinates start) {
  if (map.has_windows) return {"a map of windows cannot copy a box"};
  Rows rows;
  for (int row = 0; row < map.rows; ++row, ++start[1]) append_row(map, start, rows);
  return rows;
}

Rows read_windows(const TensorMap& map, int rank, Coordinates start, const Coordinates& offsets) {
  if (!map.has_windows || rank != map.rank) return {"the copy is not of its map's kind and rank"};
  for (int i = 1; i < rank - 1; ++i) {
    if (start[i] < map.first[i] || start[i] > map.last[i])
      return {"a copy starts outside its windows"};
    if (offsets[i] < 0 || offsets[i] >= 1 << coordinate_bits(rank))
      return {"a tap's offset is out of range"};
  }
  Rows rows;
  for (int row = 0; row < map.rows; ++row) {
    Coordinates at = start;
    for (int i = 1; i < rank - 1; ++i) at[i] += offsets[i];
    append_row(map, at, rows);
    int axis = 1;
    for (; axis < rank - 1 && start[axis] + map.steps[axis] > map.last[axis]; ++axis)
      start[axis] = map.first[axis];
    start[axis] += map.steps[axis];
  }
  return rows;
}

}  // namespace jaxconv::emulator

using namespace jaxconv::emulator;

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* extents, const cuuint64_t* pitches,
                                const cuuint32_t* box, const cuuint32_t* /*steps*/,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  *map = {};
  map->rows = static_cast<int>(box[1]);
  const bool valid = rank == 3 && describe(*map, type, rank, data, extents, pitches, box[0]) &&
                     box[1] <= 256 && box[2] == 1;
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                 void* data, const cuuint64_t* extents, const cuuint64_t* pitches,
                                 const int* near_corners, const int* far_corners,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill) {
  *map = {};
  if (rank < 3 || rank > 5 || pixels > 1024) return CUDA_ERROR_INVALID_VALUE;
  map->rows = static_cast<int>(pixels);
  map->has_windows = true;
  bool valid = describe(*map, type, rank, data, extents, pitches, channels);
  const int limit = 1 << (coordinate_bits(map->rank) - 1);
  for (size_t i = 1; i < rank - 1; ++i) {
    for (const int corner : {near_corners[i - 1], far_corners[i - 1]})
      valid &= -limit <= corner && corner < limit;
    map->first[i] = near_corners[i - 1];
    map->last[i] = map->extents[i] - 1 + far_corners[i - 1];
    map->steps[i] = steps[i];
    valid &= map->first[i] <= map->last[i] && steps[i] >= 1 && steps[i] <= 8;
  }
  map->steps[rank - 1] = 1;
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/,
                                             cudaGetDriverEntryPointFlags /*flags*/,
                                             void* /*status*/) {
  const std::string_view wanted = name;
  if (wanted == "cuTensorMapEncodeTiled")
    *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  if (wanted == "cuTensorMapEncodeIm2col")
    *function = reinterpret_cast<void*>(cuTensorMapEncodeIm2col);
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming)
