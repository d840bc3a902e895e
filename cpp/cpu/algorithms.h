// The CPU algorithms. Each runs one replica.
#pragma once

#include "cpu/parallel.h"
#include "cpu/tiling.h"
#include "problem.h"

namespace jaxconv::cpu {

// Any pass, rank and type, empty tensors included.
void direct(const Call& call, const Pool& pool);

// implicit_gemm and depthwise, which differ in what their lanes hold: fprop and dgrad...
template <class Acc>
void correlate(const Call& call, const Tiling& tiling, const Kernels<Acc>& kernels,
               const Pool& pool);

// ... and wgrad.
template <class Acc>
void filter_gradient(const Call& call, const Tiling& tiling, const Kernels<Acc>& kernels,
                     const Pool& pool);

}  // namespace jaxconv::cpu
