#include <algorithm>
#include <optional>
#include <ranges>

#include "cpu/algorithms/operations.h"

namespace jaxconv::cpu {
namespace {

// There is none for a row that is all padding.
std::optional<int64_t> source_row_of(const Padding& job, int64_t row) {
  int64_t found = 0;
  int64_t pitch = 1;
  for (const Padding::Extent& axis : std::views::reverse(job.outer)) {
    const int64_t at = row % axis.result - axis.low;
    if (at < 0 || at >= axis.source) return {};
    found += at * pitch;
    pitch *= axis.source;
    row /= axis.result;
  }
  return found;
}

void pad_row(const Padding& job, int64_t row, Range bytes) {
  const uint8_t value = *static_cast<const uint8_t*>(job.value);
  uint8_t* const to = static_cast<uint8_t*>(job.result) + row * job.row.result;
  Range inside{bytes.end, bytes.end};
  if (const auto source_row = source_row_of(job, row)) {
    inside = {std::clamp(job.row.low, bytes.begin, bytes.end),
              std::clamp(job.row.low + job.row.source, bytes.begin, bytes.end)};
    const auto* const from = static_cast<const uint8_t*>(job.source);
    const int64_t shift = *source_row * job.row.source - job.row.low;
    const uint8_t sign = job.is_unsigned ? 0x80 : 0;
    for (int64_t at = inside.begin; at < inside.end; ++at) to[at] = from[shift + at] ^ sign;
  }
  std::fill(to + bytes.begin, to + inside.begin, value);
  std::fill(to + inside.end, to + bytes.end, value);
}

}  // namespace

void pad(const Padding& job, const Pool& pool) {
  constexpr int64_t kPieceBytes = 16 << 10;
  const int64_t width = job.row.result;
  int64_t size = width;
  for (const Padding::Extent& axis : job.outer) size *= axis.result;
  parallel_for(pool.for_streaming(size / 4), ceil_div(size, kPieceBytes),
               [&](int64_t begin, int64_t end) {
                 const Range bytes{begin * kPieceBytes, std::min(end * kPieceBytes, size)};
                 for (int64_t row = bytes.begin / width; row * width < bytes.end; ++row) {
                   pad_row(job, row,
                           {std::max<int64_t>(bytes.begin - row * width, 0),
                            std::min(bytes.end - row * width, width)});
                 }
               });
}

}  // namespace jaxconv::cpu
