// What surrounds a convolution. These have one way to run, so they need no planner.
#pragma once

#include "core/affine.h"
#include "core/causal.h"
#include "core/pooling.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/parallel.h"

namespace jaxconv::cpu {

void moments(const Moments& job, const Pool& pool);
void affine(const Affine& job, void* y, const Pool& pool);
void affine_gradient(const Affine& job, const AffineGradient& gradient, const Pool& pool);
void max_pool(const MaxPool& job, const Pool& pool);
void max_pool_gradient(const MaxPool& job, const Pool& pool);
void causal(const Causal& job, const Pool& pool);  // or its gradient, if it has dy

}  // namespace jaxconv::cpu
