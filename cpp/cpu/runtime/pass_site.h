// What all calls of a pass from one place in a program have in common. See ffi/sites.h.
#pragma once

#include <optional>
#include <string>

#include "core/program.h"
#include "core/rescaling.h"
#include "cpu/planning/plan.h"
#include "cpu/support/isa.h"
#include "cpu/support/parallel.h"
#include "ffi/decode.h"

namespace jaxconv::cpu {

class PassSite {
 public:
  explicit PassSite(const DecodedCall& decoded)
      : call_(decoded.call), algorithm_(decoded.algorithm), insists_(decoded.insists) {}

  // For the `fused_` targets, and those with an extra operand.
  static PassSite fused(Pass pass, Extra extra, const Frame& frame);

  void for_each_address(const auto& visit) {
    Epilogue& epilogue = call_.epilogue;
    for (const void** each : {&call_.a, &call_.b, &epilogue.bias, &epilogue.scale, &epilogue.centre,
                              &epilogue.c, &call_.front.data, &call_.fill.value, &form_}) {
      visit(*each);
    }
    visit(epilogue.result);
    tail_.for_each_address(visit);
    if (rescaling_) rescaling_->for_each_address(visit);
  }

  const Problem& problem() const { return call_.problem; }
  void run(const Pool& pool);

 private:
  struct Planned {
    const Isa* isa = nullptr;
    int threads = 0;
    Plan plan;
  };

  const Plan& plan(bool is_prepared, int threads);

  Call call_;
  std::string algorithm_;
  bool insists_;
  Program tail_;  // without what the epilogue has absorbed, so its code may be empty
  std::optional<Rescaling> rescaling_;
  bool has_absorbed_ = false;
  Planned plans_[2];  // for the plain filter, and for its form

  const void* form_ = nullptr;  // of a prepared filter, or its digest
  size_t form_bytes_ = 0;
};

}  // namespace jaxconv::cpu
