// The copies that fill the stages of one GEMM operand, one step of the depth after another.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/operands.cuh"
#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

// Eight lanes copy a line of the cache, and a thread has the same place in several such lines. What
// does not change from step to step is worked out once.
template <class Tile, int kBlockThreads, class Operand>
class Loader {
 public:
  JAXCONV_DEVICE Loader(const Operand& operand, int first_result, int first_depth)
      : operand_(operand), first_result_(first_result), depth_(first_depth) {
    if constexpr (Tile::kRowsAlongDepth) {
      place_rows(first_result);
    } else {
      JAXCONV_UNROLL
      for (int j = 0; j < kColumnCopies; ++j)
        columns_[j] = kept(operand.column(first_result + own_column(j)));
    }
  }

  template <class T>
  JAXCONV_DEVICE void fill_next(T* stage) {
    if constexpr (!Tile::kRowsAlongDepth) place_rows(depth_);
    const int bytes = operand_.access * static_cast<int>(sizeof(T));
    if (bytes >= kAccessBytes) {  // equalities would become a jump table
      copy_chunks(stage);
    } else if (sizeof(T) == 8 || bytes >= 8) {
      copy_pieces<8>(stage);
    } else if constexpr (sizeof(T) <= 4) {
      if (sizeof(T) == 4 || bytes >= 4) {
        copy_pieces<4>(stage);
      } else {
        copy_pieces<sizeof(T)>(stage);
      }
    }
    depth_ += Tile::kDepth;
  }

 private:
  static constexpr int kLanes = Tile::kRowChunks < 8 ? Tile::kRowChunks : 8;
  static constexpr int kColumnCopies = Tile::kRowChunks / kLanes;
  static constexpr int kRowStep = kBlockThreads / kLanes;
  static constexpr int kRowCopies = Tile::kRows / kRowStep;
  static_assert(Tile::kRows % kRowStep == 0 && (!Tile::kRowsAlongDepth || kColumnCopies == 1));

  JAXCONV_DEVICE static int own_row(int i) { return thread_index() / kLanes + i * kRowStep; }
  JAXCONV_DEVICE static int own_column(int j) {
    return (thread_index() % kLanes + j * kLanes) * Tile::kChunk;
  }
  JAXCONV_DEVICE static int own_index(int i, int j) {
    return Tile::shifted(Tile::index(own_row(0), own_column(0)),
                         Tile::index(i * kRowStep, j * kLanes * Tile::kChunk));
  }

  JAXCONV_DEVICE void place_rows(int first) {
    JAXCONV_UNROLL
    for (int i = 0; i < kRowCopies; ++i) rows_[i] = operand_.row(first + own_row(i));
  }

  template <int kBytes>
  JAXCONV_DEVICE void copy(void* to, const Place& place) const {
    copy_async<kBytes>(to, nth_line(operand_.data + place.offset, place.line, operand_.pitch),
                       place.exists);
  }

  template <class T>
  JAXCONV_DEVICE void copy_chunks(T* stage) {
    if constexpr (Tile::kRowsAlongDepth) {
      if (run_left_ <= 0) enter_tap();
      JAXCONV_UNROLL
      for (int i = 0; i < kRowCopies; ++i)
        copy<kAccessBytes>(stage + own_index(i, 0), {lines_[i], offset_, lines_[i] >= 0});
      offset_ += Tile::kDepth;
      run_left_ -= Tile::kDepth;
    } else {
      JAXCONV_UNROLL
      for (int i = 0; i < kRowCopies; ++i) {
        JAXCONV_UNROLL
        for (int j = 0; j < kColumnCopies; ++j)
          copy<kAccessBytes>(stage + own_index(i, j), operand_.place(rows_[i], columns_[j]));
      }
    }
  }

  // Within a tap, the steps only move along the channels of the same lines.
  JAXCONV_DEVICE void enter_tap() {
    const auto column = operand_.column(depth_ + own_column(0));
    run_left_ = operand_.run_from(column);
    JAXCONV_UNROLL
    for (int i = 0; i < kRowCopies; ++i) {
      const Place place = operand_.place(rows_[i], column);
      lines_[i] = place.exists ? place.line : -1;
      offset_ = place.offset;
    }
  }

  // For channels that are not whole chunks.
  template <int kBytes, class T>
  JAXCONV_DEVICE void copy_pieces(T* stage) const {
    const int first = Tile::kRowsAlongDepth ? depth_ : first_result_;
    JAXCONV_NO_UNROLL
    for (int n = 0; n < kColumnCopies * Tile::kChunk; n += kBytes / sizeof(T)) {
      const int j = n / Tile::kChunk;
      const int piece = n % Tile::kChunk;
      const auto column = operand_.column(first + own_column(j) + piece);
      JAXCONV_UNROLL
      for (int i = 0; i < kRowCopies; ++i)
        copy<kBytes>(stage + own_index(i, 0) + j * kLanes * Tile::kChunk + piece,
                     operand_.place(rows_[i], column));
    }
  }

  const Operand& operand_;
  int first_result_;
  int depth_;
  typename Operand::Row rows_[kRowCopies];
  typename Operand::Column columns_[kColumnCopies];  // if rows run along the results
  int lines_[kRowCopies] = {};                       // if they run along the depth, as do these
  int offset_ = 0;
  int run_left_ = 0;
};

}  // namespace jaxconv::cuda
