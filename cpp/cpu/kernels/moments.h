// See ColumnMoments and RowMoments.
#pragma once

#include "cpu/kernels/row.h"
#include "cpu/kernels/streaming.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Takes rows kRows at a time, and then what is left in halves.
template <int kRows, class T>
JAXCONV_INLINE void add_rows(const ColumnMoments& job, const T* x, int64_t row) {
  for (; row + kRows <= job.count; row += kRows) {
    const T* rows[kRows];
    JAXCONV_UNROLL
    for (int m = 0; m < kRows; ++m) rows[m] = x + job.rows[row + m];
    along_row(job.columns, [&](auto part) {
      const Floats origin = load(job.sums[0] + part.at);
      Floats sum = part.get(rows[0]) - origin;
      Floats squares = sum * sum;
      JAXCONV_UNROLL
      for (int m = 1; m < kRows; ++m) {
        const Floats distance = part.get(rows[m]) - origin;
        sum += distance;
        squares += distance * distance;
      }
      accumulate(job.sums[1] + part.at, sum);
      accumulate(job.sums[2] + part.at, squares);
    });
  }
  if constexpr (kRows > 1) add_rows<kRows / 2>(job, x, row);
}

template <class T>
[[gnu::flatten]] void column_moments(const ColumnMoments& description) {
  const ColumnMoments job = description;  // a copy cannot alias the stores
  const T* x = static_cast<const T*>(job.x) + job.first;
  if (job.starts) {
    along_row(job.columns, [&](auto part) {
      const Floats first = part.get(x + job.rows[0]);
      store(job.sums[0] + part.at, first * 0.0F == 0 ? first : Floats{});  // if it is finite
      store(job.sums[1] + part.at, Floats{});
      store(job.sums[2] + part.at, Floats{});
    });
  }
  add_rows<8>(job, x, 0);
}

// The second pass over a row finds it in L1.
template <class T>
[[gnu::flatten]] void row_moments(const RowMoments& description) {
  const RowMoments job = description;
  const T* x = static_cast<const T*>(job.x) + job.rows.first;
  const auto columns = static_cast<float>(job.rows.columns);
  for (int64_t row = 0; row < job.rows.count; ++row, x += job.rows.columns) {
    Floats sums{};
    along_row(job.rows.columns, [&](auto part) { sums += part.get(x); });
    const auto sum = sum_of_lanes<float>(sums);
    const float mean = sum / columns;
    Floats squares{};
    along_row(job.rows.columns, [&](auto part) {
      const Floats distance = part.inside(part.get(x) - mean);
      squares += distance * distance;
    });
    job.sums[0][row] = sum;
    job.sums[1][row] = sum_of_lanes<float>(squares);
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
