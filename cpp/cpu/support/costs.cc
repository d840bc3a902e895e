#include "cpu/support/costs.h"

#include <numeric>
#include <span>

namespace jaxconv::cpu {
namespace {

struct Rates {
  std::string_view kernel;
  Pass pass;
  Work rates;
};

using enum Pass;

constexpr Rates kAvx512[] = {
#include "cpu/support/rates_avx512.inc"
};

// These also serve the instruction sets that have not been measured.
constexpr Rates kAvx2[] = {
#include "cpu/support/rates_avx2.inc"
};

}  // namespace

double Hardware::stretch(std::span<const double> sizes) const {
  constexpr double kUnforeseen = 0.15;
  List<double> loads(threads);
  List<Range> parts;
  for (int i = 0; i < threads; ++i) parts.push_back(nth_share(i, threads, std::ssize(sizes)));
  for (size_t n = 0; n < sizes.size(); ++n) {
    const auto idle = std::ranges::min_element(loads);
    auto part = idle - loads.begin();
    while (parts[part].size() == 0) part = (part + 1) % threads;
    *idle += sizes[parts[part].begin++];
  }
  const double mean = std::accumulate(loads.begin(), loads.end(), 0.0) / threads;
  return (std::ranges::max(loads) + kUnforeseen * std::ranges::max(sizes)) / mean;
}

Work fitted_rates(const Hardware& hardware, std::string_view kernel, Pass pass) {
  using Table = std::span<const Rates>;
  // AVX2's rates for int8 are those of its stand-in for a dot product.
  const bool is_native = kernel == "quads" && !hardware.splits_bytes;
  for (const Rates& row :
       hardware.vector_bytes == 64 || is_native ? Table(kAvx512) : Table(kAvx2)) {
    if (row.kernel == kernel && row.pass == pass) return row.rates;
  }
  // A kernel that was not timed in this pass is a variant of the plain register tile.
  return kernel == "channels" ? Work{1, 1, 1, 1, 1} : fitted_rates(hardware, "channels", pass);
}

}  // namespace jaxconv::cpu
