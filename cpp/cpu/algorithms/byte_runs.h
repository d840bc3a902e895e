// Copies the pixels of an image that are ByteRuns into whole words of a halo.
#pragma once

#include <algorithm>

#include "cpu/algorithms/operand.h"
#include "cpu/kernels/kernels.h"
#include "cpu/support/isa.h"
#include "cpu/support/ranges.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {

// Some pixels of a row, or some rows.
struct Pieces {
  int64_t count;
  int64_t step;   // in the image
  int64_t pitch;  // in the halo
};

// It takes those `words` of each pixel, from that `pixel` on.
template <class Acc>
void copy_runs(const Kernels<Acc>& kernels, const Operand& image, int64_t pixel, Range words,
               Pieces pixels, Pieces rows, Acc* target) {
  constexpr int64_t kWord = sizeof(Acc);
  const ByteRuns& runs = image.runs;
  const Operand::Place place = image.place_of(pixel);
  const int8_t* const first_row =
      static_cast<const int8_t*>(place.array) + place.pixel / runs.per_row * runs.row_bytes;
  const int64_t first = runs.first + place.pixel % runs.per_row * runs.step + words.begin * kWord;
  const int64_t bytes = std::min(words.size() * kWord, runs.bytes - words.begin * kWord);
  const int64_t stride = pixels.step * runs.step;
  const auto copy_inside = [&](int64_t row, Range wanted, int8_t* to) {
    const Range inside{std::max<int64_t>(wanted.begin, 0), std::min(wanted.end, runs.row_bytes)};
    if (inside.size() <= 0) return;
    std::copy_n(first_row + row * rows.step * runs.row_bytes + inside.begin, inside.size(),
                to + (inside.begin - wanted.begin));
  };

  if (std::max(stride, pixels.pitch * kWord) > current_isa().kernels->vector_bytes) {
    for (int64_t row = 0; row < rows.count; ++row) {
      auto* to = reinterpret_cast<int8_t*>(target + row * rows.pitch);
      std::fill_n(to, pixels.count * pixels.pitch * kWord, image.padding);
      for (int64_t i = 0; i < pixels.count; ++i, to += pixels.pitch * kWord)
        copy_inside(row, {first + i * stride, first + i * stride + bytes}, to);
    }
    return;
  }

  // Short runs are spread out by vectors, from a copy of their rows that has its padding.
  const int64_t span = (pixels.count - 1) * stride + bytes;
  const AlignedArray<int8_t> padded(rows.count * span + kMaxVectorBytes);
  if (first < 0 || first + span > runs.row_bytes)
    std::fill_n(padded.data(), rows.count * span, image.padding);
  for (int64_t row = 0; row < rows.count; ++row)
    copy_inside(row, {first, first + span}, padded.data() + row * span);
  kernels.spread_runs({.source = padded.data(),
                       .source_pitch = span,
                       .target = target,
                       .target_pitch = rows.pitch,
                       .rows = rows.count,
                       .count = pixels.count,
                       .bytes = bytes,
                       .stride = stride,
                       .pitch = pixels.pitch});
}

}  // namespace jaxconv::cpu
