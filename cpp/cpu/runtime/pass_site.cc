#include "cpu/runtime/pass_site.h"

#include "cpu/algorithms/program/absorb.h"
#include "cpu/runtime/preparation.h"
#include "cpu/runtime/run.h"
#include "cpu/support/counters.h"
#include "ffi/decode_program.h"

namespace jaxconv::cpu {

PassSite PassSite::fused(Pass pass, Extra extra, const Frame& frame) {
  const auto others = static_cast<size_t>(frame.get<int64_t>("tail_operands"));
  const bool is_prepared = frame.get<bool>("is_prepared");
  Options options = options_of(frame);
  options.other_operands = others + is_prepared + (extra != Extra::kNone);
  options.extra = extra;
  options.taps_last = frame.get<bool>("taps_last");
  options.has_tail = frame.get<bool>("has_tail");
  require(pass != Pass::kWgrad || !(is_prepared || options.has_tail || options.taps_last),
          "wgrad takes no tail, and no form of a filter");
  PassSite site(decode(pass, frame, options, kActivationNames));
  const size_t first = frame.operands.size() - others;
  if (is_prepared) {
    site.form_ = frame.operand(first - 1).untyped_data();
    site.form_bytes_ = frame.operand(first - 1).size_bytes();
  }
  if (!options.has_tail) return site;
  site.tail_ = decode_tail_program(frame, first, site.problem());
  if (site.problem().replicas == 1) site.rescaling_ = absorb_rescaling(site.call_, site.tail_);
  site.has_absorbed_ = site.rescaling_ || absorb_tail(site.call_, site.tail_);
  return site;
}

void PassSite::run(const Pool& pool) {
  Call call = call_;
  if (!tail_.code.empty()) call.epilogue.tail = &tail_;
  if (rescaling_) call.epilogue.rescaling = &*rescaling_;
  if (has_absorbed_) count_one(absorbed_tails);
  const std::shared_ptr<HeldForm> held =
      form_bytes_ == kDigestBytes ? find_form({static_cast<const char*>(form_), form_bytes_})
                                  : nullptr;
  if (form_bytes_ > 0 && problem().replicas == 1 && !problem().empty()) {
    const std::span given(static_cast<const std::byte*>(form_), form_bytes_);
    adopt(call, held ? held->content() : given, plan(true, pool.threads));
  }
  cpu::run(call, plan(call.problem.is_prepared, pool.threads), algorithm_, insists_, pool);
}

const Plan& PassSite::plan(bool is_prepared, int threads) {
  Planned& latest = plans_[is_prepared];
  if (const Isa& isa = current_isa(); latest.isa != &isa || latest.threads != threads) {
    Problem wanted = problem();
    wanted.is_prepared = is_prepared;
    latest = {&isa, threads, plan_for(wanted, isa, threads, algorithm_)};
  }
  return latest.plan;
}

}  // namespace jaxconv::cpu
