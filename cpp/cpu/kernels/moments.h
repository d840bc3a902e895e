// See RowMoments.
#pragma once

#include "cpu/kernels/row.h"
#include "cpu/kernels/streaming.h"

namespace jaxconv::cpu::JAXCONV_ISA {

template <class T>
[[gnu::flatten]] void column_moments(const RowMoments& description) {
  const RowMoments job = description;  // a copy cannot alias the stores
  const T* x = static_cast<const T*>(job.x) + job.rows.first;
  along_row(job.rows.columns, [&](auto part) {
    const Floats first = part.get(x);
    store(job.sums[0] + part.at, first * 0.0F == 0 ? first : Floats{});  // if it is finite
    store(job.sums[1] + part.at, Floats{});
    store(job.sums[2] + part.at, Floats{});
  });
  for (int64_t row = 0; row < job.rows.count; ++row, x += job.rows.columns) {
    along_row(job.rows.columns, [&](auto part) {
      const Floats distance = part.get(x) - load(job.sums[0] + part.at);
      accumulate(job.sums[1] + part.at, distance);
      accumulate(job.sums[2] + part.at, distance * distance);
    });
  }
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
