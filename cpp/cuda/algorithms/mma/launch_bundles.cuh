// What the launchers of the mma halo kernels share.
#pragma once

#include "cuda/algorithms/algorithms.h"
#include "cuda/algorithms/mma/bundles.cuh"
#include "cuda/kernels/tables.h"

namespace jaxconv::cuda {

inline BundleParams bundle_params(const Job& job) {
  const Problem& problem = job.call.problem;
  const Bundles bundles(problem);
  const BundleLayout layout(problem, bundles, job.plan.halo);
  const int64_t kinds = problem.replicas * layout.slabs.value * bundles.column_tiles.value;
  return {.source = job.call.a,
          .other = job.call.b,
          .packed = static_cast<uint32_t*>(job.workspace),
          .results = Results(job.call),
          .bundles = bundles,
          .layout = layout,
          .replicas = Divisor(problem.replicas),
          .sharers = narrow(job.plan.splits.sharers / bundles.geometry.phases),
          .first_split = job.first_split(),
          .all_splits =
              problem.pass == Pass::kWgrad ? job.all_splits() : narrow(job.plan.blocks / kinds),
          .filters = narrow(problem.filters())};
}

// Calls body.operator()<T, kFragments>().
template <class Body>
void with_bundle_kernel(const Problem& problem, const Bundles& bundles, const Body& body) {
  with_short_float(problem.type, [&]<class T>() {
    if (bundles.fragments == 2) return body.template operator()<T, 2>();
    if (bundles.fragments == 4) return body.template operator()<T, 4>();
    body.template operator()<T, 8>();
  });
}

}  // namespace jaxconv::cuda
