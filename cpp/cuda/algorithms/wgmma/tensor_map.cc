#include "cuda/algorithms/wgmma/tensor_map.h"

#include "cuda/planning/tiles.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {
namespace {

constexpr int kMaxStride = 8;
// By rank. A corner is a signed number of this many bits, and a tap's offset an unsigned one.
constexpr int kCoordinateBits[] = {0, 16, 8, 5};

// The module is not linked with the driver, so that it imports on a machine without one.
template <class Function>
Function* from_driver(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault, nullptr),
        name);
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + name);
  return reinterpret_cast<Function*>(function);
}

void check_encoding(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  throw std::runtime_error("the driver refused a tensor map, with error " + std::to_string(result));
}

CUtensorMapDataType map_type(DType type) {
  return type == DType::kFloat32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
}

// How far the last window starts beyond the last pixel.
int far_corner(const Slide& axis, int corner) {
  return corner + (axis.positions.value - 1) * axis.source_step - (axis.source - 1);
}

}  // namespace

WindowBounds::WindowBounds(const Geometry& geometry) {
  for (int i = 0; i < kTunedRank; ++i) {
    const Slide& axis = geometry.axes[i];
    const Reach reach = axis.reach();
    corner[i] = reach.first;
    const bool idle =
        axis.source == 1 && axis.positions.value == 1 && reach.first == 0 && reach.last == 0;
    if (idle && i < kRowAxis && rank == kTunedRank - i) --rank;
  }
}

std::string_view windows_refusal(const Geometry& geometry) {
  const WindowBounds bounds(geometry);
  const int limit = 1 << (kCoordinateBits[bounds.rank] - 1);
  for (int i = kTunedRank - bounds.rank; i < kTunedRank; ++i) {
    const Slide& axis = geometry.axes[i];
    const Reach reach = axis.reach();
    for (const int corner : {reach.first, far_corner(axis, reach.first)}) {
      if (corner < -limit || corner >= limit) return "its padding is too wide for the copy engine";
    }
    if (reach.last - reach.first >= 2 * limit)
      return "its windows are too wide for the copy engine";
    if (axis.source_step > kMaxStride && axis.positions.value > 1)
      return "its stride is too long for the copy engine";
  }
  return "";
}

CUtensorMap windows_map(const void* source, const Problem& problem, const Geometry& geometry,
                        int rows) {
  static auto* const encode =
      from_driver<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const WindowBounds bounds(geometry);
  const int64_t element_bytes = bytes_of(problem.type);

  // The driver's arrays start at the fastest-varying axis.
  cuuint64_t extents[kTunedRank + 2] = {static_cast<cuuint64_t>(geometry.source_channels)};
  cuuint64_t pitches[kTunedRank + 1] = {extents[0] * element_bytes};
  cuuint32_t steps[kTunedRank + 2] = {1, 1, 1, 1, 1};
  int near_corners[kTunedRank] = {};
  int far_corners[kTunedRank] = {};
  for (int n = 0; n < bounds.rank; ++n) {
    const Slide& axis = geometry.axes[kRowAxis - n];
    extents[n + 1] = axis.source;
    pitches[n + 1] = pitches[n] * axis.source;
    steps[n + 1] = axis.positions.value > 1 ? axis.source_step : 1;
    near_corners[n] = bounds.corner[kRowAxis - n];
    far_corners[n] = far_corner(axis, near_corners[n]);
  }
  extents[bounds.rank + 1] = problem.replicas * problem.batch;

  CUtensorMap map{};
  check_encoding(encode(&map, map_type(problem.type), bounds.rank + 2, const_cast<void*>(source),
                        extents, pitches, near_corners, far_corners, kDepthBytes / element_bytes,
                        rows, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

CUtensorMap matrices_map(const Matrices& matrices, DType type, int rows) {
  static auto* const encode =
      from_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto whole = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t extents[] = {whole(matrices.columns), whole(matrices.rows),
                                whole(matrices.count)};
  const cuuint64_t row_bytes = extents[0] * bytes_of(type);
  const cuuint64_t pitches[] = {row_bytes, row_bytes * extents[1]};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kDepthBytes / bytes_of(type)),
                            static_cast<cuuint32_t>(rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};

  CUtensorMap map{};
  check_encoding(encode(&map, map_type(type), 3, const_cast<void*>(matrices.data), extents, pitches,
                        box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

}  // namespace jaxconv::cuda
