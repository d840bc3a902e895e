// One stage of one GEMM operand in shared memory, and the copies that fill it.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/operands.cuh"
#include "cuda/tiles.h"

namespace jaxconv::cuda {

// An operand keeps the orientation that it has in global memory: its rows run along the GEMM's
// depth (`kAlongDepth`) or along its `kExtent` results.
template <class T, int kExtent, bool kAlongDepth>
struct SharedTile {
  static constexpr bool kRowsAlongDepth = kAlongDepth;
  static constexpr int kDepth = kDepthBytes / sizeof(T);
  static constexpr int kRows = kAlongDepth ? kExtent : kDepth;
  static constexpr int kColumns = kAlongDepth ? kDepth : kExtent;
  static constexpr int kChunk = kAccessBytes / sizeof(T);
  static constexpr int kRowChunks = kColumns / kChunk;
  static constexpr int kSize = kRows * kColumns;
  static_assert(kRowChunks == 4 || kRowChunks % 8 == 0);

  // Chunks of 16 bytes are permuted within a row. One chunk of 8 rows then covers all the banks,
  // as ldmatrix needs, and so do two chunks of 4 rows, as loads of single elements need.
  JAXCONV_DEVICE static int index(int row, int column) {
    const int swizzle = kRowChunks == 4 ? (row >> 1 & 3) : (row & 3) << 1 | (row >> 2 & 1);
    return row * kColumns + (column ^ swizzle * kChunk);
  }

  JAXCONV_DEVICE static int index_of(int result, int depth) {
    return kAlongDepth ? index(result, depth) : index(depth, result);
  }

  // The index of a sum of two places whose coordinates share no bits. With a constant `shift`, all
  // but its swizzled bits become an immediate offset, so unrolled loops need few address registers.
  JAXCONV_DEVICE static int shifted(int own, int shift) {
    constexpr int kSwizzled = 8 * kChunk - 1;
    return (own ^ (shift & kSwizzled)) + (shift & ~kSwizzled);
  }

  const T* data;
};

// A thread copies the same chunk of several rows.
template <class Tile, int kBlockThreads, class Operand>
class Loader {
 public:
  JAXCONV_DEVICE Loader(const Operand& operand, int first_result)
      : operand_(operand), first_result_(first_result) {
    if constexpr (Tile::kRowsAlongDepth) place_rows(first_result);
  }

  template <class T>
  JAXCONV_DEVICE void fill(T* stage, int first_depth) {
    if constexpr (!Tile::kRowsAlongDepth) place_rows(first_depth);
    const int first_column = Tile::kRowsAlongDepth ? first_depth : first_result_;
    const int bytes = operand_.access * static_cast<int>(sizeof(T));
    if (bytes == kAccessBytes) return copy<kAccessBytes>(stage, first_column);
    if constexpr (sizeof(T) <= 2) {
      if (bytes < 4) return copy<sizeof(T)>(stage, first_column);
    }
    if constexpr (sizeof(T) <= 4) {
      if (bytes == 4) return copy<4>(stage, first_column);
    }
    copy<8>(stage, first_column);
  }

 private:
  static constexpr int kRowStep = kBlockThreads / Tile::kRowChunks;
  static constexpr int kCopies = Tile::kRows / kRowStep;
  static_assert(kBlockThreads % Tile::kRowChunks == 0 && Tile::kRows % kRowStep == 0);

  JAXCONV_DEVICE static int own_row(int copy) {
    return thread_index() / Tile::kRowChunks + copy * kRowStep;
  }

  JAXCONV_DEVICE void place_rows(int first) {
    JAXCONV_UNROLL
    for (int i = 0; i < kCopies; ++i) rows_[i] = operand_.row(first + own_row(i));
  }

  template <int kBytes, class T>
  JAXCONV_DEVICE void copy(T* stage, int first_column) const {
    const int chunk = thread_index() % Tile::kRowChunks * Tile::kChunk;
    const int own = Tile::index(own_row(0), chunk);
    JAXCONV_NO_UNROLL
    for (int piece = 0; piece < Tile::kChunk; piece += kBytes / sizeof(T)) {
      const auto column = operand_.column(first_column + chunk + piece);
      JAXCONV_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        const Place place = operand_.place(rows_[i], column);
        copy_async<kBytes>(stage + piece + Tile::shifted(own, Tile::index(i * kRowStep, 0)),
                           nth_line(operand_.data + place.offset, place.line, operand_.pitch),
                           place.exists);
      }
    }
  }

  const Operand& operand_;
  int first_result_;
  typename Operand::Row rows_[kCopies];
};

}  // namespace jaxconv::cuda
