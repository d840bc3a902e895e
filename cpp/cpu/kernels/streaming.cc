// Compiled once per instruction set, into the namespace JAXCONV_ISA.
#include "cpu/kernels/streaming.h"

#include "cpu/kernels/causal_lines.h"
#include "cpu/kernels/causal_rows.h"
#include "cpu/kernels/max_pool.h"

namespace jaxconv::cpu::JAXCONV_ISA {
namespace {

template <class T>
constexpr StreamingKernels kFor{{max_pool<T>, max_pool_plane<T>},
                                {max_pool_gradient<T>, max_pool_plane_gradient<T>},
                                {causal_rows<T>, causal_lines<T>}};

}  // namespace

extern constinit const StreamingSet kStreaming{kFor<float>, kFor<BFloat16>, kFor<Float16>};

}  // namespace jaxconv::cpu::JAXCONV_ISA
