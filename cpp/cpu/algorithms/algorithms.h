// The CPU algorithms, chosen by the type of the plan. Each runs one replica.
#pragma once

#include "core/logical.h"
#include "core/problem.h"
#include "cpu/kernels/kernels.h"
#include "cpu/support/parallel.h"

namespace jaxconv::cpu {

struct AlongRows;
struct Col2im;
struct Sliding;
struct Streamed;
struct Tiling;
struct Winograd;

// Any pass, rank and type, empty tensors included.
template <class Acc>
void direct(const Call&, const Kernels<Acc>&, const Pool&);

// fprop and dgrad.
template <class Acc>
void correlate(const Call&, const Tiling&, const Kernels<Acc>&, const Pool&);
template <class Acc>
void correlate(const Call&, const Winograd&, const Kernels<Acc>&, const Pool&);
template <class Acc>
void correlate(const Call&, const Sliding&, const Kernels<Acc>&, const Pool&);
template <class Acc>
void correlate(const Call&, const AlongRows&, const Kernels<Acc>&, const Pool&);
template <class Acc>
void correlate(const Call&, const Col2im&, const Kernels<Acc>&, const Pool&);
template <class Acc>
void correlate(const Call&, const Streamed&, const Kernels<Acc>&, const Pool&);

// What `Call::prepared` then points to.
template <class Acc>
void pack_filter(const Call&, const Tiling&, const Kernels<Acc>&, const Pool&, Acc* memory);
template <class Acc>
void pack_filter(const Call& call, const Sliding& plan, const Kernels<Acc>& kernels, Acc* memory);
template <class Acc>
void transform_filter(const Call&, const Winograd&, const Kernels<Acc>&, const Pool&, Acc* memory);

// wgrad.
template <class Acc>
void filter_gradient(const Call&, const Tiling&, const Kernels<Acc>&, const Pool&);
template <class Acc>
void filter_gradient(const Call&, const Winograd&, const Kernels<Acc>&, const Pool&);
template <class Acc>
void filter_gradient(const Call&, const Sliding&, const Kernels<Acc>&, const Pool&);
template <class Acc>
void filter_gradient(const Call&, const AlongRows&, const Kernels<Acc>&, const Pool&);
template <class Acc>
void filter_gradient(const Call&, const Streamed&, const Kernels<Acc>&, const Pool&);

void logical(const Logical& job, const Pool& pool);

}  // namespace jaxconv::cpu
