// im2col and col2im: between a halo and its unfolded form, with a window per row. See Windows.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// What a run's last vector writes past its end, the next run overwrites.
template <class Acc>
void im2col(const Windows<Acc>& description) {
  const Windows<Acc> job = description;
  for (int64_t r = 0; r < job.row_count; ++r) {
    const Acc* window = job.halo + job.rows[r];
    Acc* to = job.unfolded + r * job.unfolded_pitch;
    for (int64_t k = 0; k < job.run_count; ++k, to += job.length) {
      const Acc* from = window + job.runs[k];
      for (int64_t i = 0; i < job.length; i += kLanes<Acc>) store(to + i, load(from + i));
    }
  }
}

template <class Acc>
void col2im(const Windows<Acc>& description) {
  const Windows<Acc> job = description;
  const int64_t last = (job.length - 1) / kLanes<Acc> * kLanes<Acc>;
  Indices<Acc> in_run{};
  for (int lane = 0; last + lane < job.length; ++lane) in_run[lane] = -1;

  for (int64_t r = 0; r < job.row_count; ++r) {
    Acc* window = job.halo + job.rows[r];
    const Acc* from = job.unfolded + r * job.unfolded_pitch;
    for (int64_t k = 0; k < job.run_count; ++k, from += job.length) {
      Acc* to = window + job.runs[k];
      for (int64_t i = 0; i < last; i += kLanes<Acc>) store(to + i, load(to + i) + load(from + i));
      store(to + last, load(to + last) + (in_run ? load(from + last) : Vector<Acc>{}));
    }
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
