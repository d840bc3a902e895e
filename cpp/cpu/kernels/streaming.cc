// Compiled once per instruction set, into the namespace JAXCONV_ISA.
#include "cpu/kernels/streaming.h"

#include "cpu/kernels/affine.h"
#include "cpu/kernels/causal_lines.h"
#include "cpu/kernels/causal_rows.h"
#include "cpu/kernels/max_pool.h"
#include "cpu/kernels/moments.h"

namespace jaxconv::cpu::JAXCONV_ISA {
namespace {

template <class T>
constexpr StreamingKernels kFor{column_moments<T>,
                                row_moments<T>,
                                affine<T>,
                                affine_gradient<T>,
                                max_pool<T>,
                                max_pool_gradient<T>,
                                {causal_rows<T>, causal_lines<T>}};

}  // namespace

extern constinit const StreamingSet kStreaming{kFor<float>, kFor<BFloat16>, kFor<Float16>};

}  // namespace jaxconv::cpu::JAXCONV_ISA
