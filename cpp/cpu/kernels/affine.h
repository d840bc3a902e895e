// See AffineRows. The loops wait for memory, which hides their branches on the options.
#pragma once

#include "cpu/kernels/nonlinearity.h"
#include "cpu/kernels/row.h"
#include "cpu/kernels/streaming.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// One row's z, which both directions must round alike.
template <class T>
class Preactivation {
 public:
  JAXCONV_INLINE Preactivation(const AffineRows& job, int64_t row)
      : first(job.rows.first + row * job.rows.columns),
        row_scale(job.row_coefficients[1] ? job.row_coefficients[1][row] : 1),
        row_centre_(job.row_coefficients[0] ? job.row_coefficients[0][row] : 0),
        job_(job) {}

  JAXCONV_INLINE Floats centred(auto part) const {
    const Floats x = part.get(static_cast<const T*>(job_.x) + first);
    return x - load(job_.coefficients[0] + part.at) - row_centre_;
  }

  JAXCONV_INLINE Floats scale(auto part) const { return load(job_.coefficients[1] + part.at); }

  JAXCONV_INLINE Floats operator()(auto part) const {
    const Floats z =
        centred(part) * (scale(part) * row_scale) + load(job_.coefficients[2] + part.at);
    return job_.residual ? z + part.get(static_cast<const T*>(job_.residual) + first) : z;
  }

  const int64_t first;
  const float row_scale;

 private:
  const float row_centre_;
  const AffineRows& job_;
};

template <class T>
[[gnu::flatten]] void affine(const AffineRows& description) {
  const AffineRows job = description;  // a copy cannot alias the stores
  for (int64_t row = 0; row < job.rows.count; ++row) {
    const Preactivation<T> z(job, row);
    T* y = static_cast<T*>(job.result) + z.first;
    along_row(job.rows.columns, [&](auto part) { part.put(y, apply(job.activation, z(part))); });
  }
}

template <class T>
[[gnu::flatten]] void affine_gradient(const AffineRows& description) {
  const AffineRows job = description;
  for (int64_t row = 0; row < job.rows.count; ++row) {
    const Preactivation<T> z(job, row);
    Floats row_sum{};
    Floats row_moment{};
    along_row(job.rows.columns, [&](auto part) {
      const Floats centred = z.centred(part);
      const Floats dy = part.get(static_cast<const T*>(job.dy) + z.first);
      const Floats dz = pull_back(job.activation, z(part), dy);
      const Floats by_column = dz * z.row_scale;
      const Floats by_row = dz * z.scale(part);
      accumulate(job.column_sums[0] + part.at, by_column);
      accumulate(job.column_sums[1] + part.at, by_column * centred);
      accumulate(job.column_sums[2] + part.at, dz);
      row_sum += by_row;
      row_moment += by_row * centred;
      if (job.result) part.put(static_cast<T*>(job.result) + z.first, dz);
    });
    if (!job.row_sums[0]) continue;
    job.row_sums[0][row] = -z.row_scale * sum_of_lanes<float>(row_sum);
    job.row_sums[1][row] = sum_of_lanes<float>(row_moment);
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
