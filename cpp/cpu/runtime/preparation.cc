#include "cpu/runtime/preparation.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "core/recent.h"
#include "cpu/algorithms/algorithms.h"
#include "cpu/runtime/run.h"

namespace jaxconv::cpu {
namespace {

struct Shelf {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<HeldForm>, std::less<>> forms;
};

// It is never destroyed, since XLA's threads outlive this library's destructors.
Shelf& shelf() {
  static auto* const only = new Shelf;
  return *only;
}

}  // namespace

std::shared_ptr<HeldForm> hold_form(std::string_view digest, std::span<const std::byte> form) {
  if (auto known = find_form(digest)) return known;
  auto held = std::make_shared<HeldForm>(HeldForm{allocate(std::ssize(form)), form.size()});
  std::memcpy(held->memory.get(), form.data(), form.size());
  const std::scoped_lock lock(shelf().mutex);
  std::erase_if(shelf().forms, [](const auto& each) { return each.second.expired(); });
  shelf().forms[std::string(digest)] = held;
  return held;
}

std::shared_ptr<HeldForm> find_form(std::string_view digest) {
  thread_local std::string key;
  thread_local Recent<std::string, std::weak_ptr<HeldForm>> own;  // which needs no lock
  std::weak_ptr<HeldForm>& known = own.get(key = digest, [] { return std::weak_ptr<HeldForm>(); });
  if (auto held = known.lock()) return held;
  const std::scoped_lock lock(shelf().mutex);
  if (const auto found = shelf().forms.find(digest); found != shelf().forms.end())
    known = found->second;
  return known.lock();
}

void prepare(const Call& call, std::string_view algorithm, std::span<std::byte> form,
             const Pool& pool) {
  const Isa& isa = current_isa();
  const Plan plan = plan_for(call.problem, isa, pool.threads, algorithm);
  std::ranges::fill(form, std::byte{0});
  if (plan.prepared_bytes == 0 || plan.prepared_bytes != std::ssize(form)) return;
  std::memcpy(form.data(), plan.stamp.data(), sizeof plan.stamp);
  with_kernels(kernels_of(plan, isa), call.problem.type,
               [&]<class Acc>(const Kernels<Acc>& kernels) {
                 auto* const memory = reinterpret_cast<Acc*>(form.data() + sizeof plan.stamp);
                 if (const auto* tiling = std::get_if<Tiling>(&plan.method)) {
                   pack_filter(call, *tiling, kernels, pool, memory);
                 } else if (const auto* sliding = std::get_if<Sliding>(&plan.method)) {
                   pack_filter(call, *sliding, kernels, memory);
                 } else if constexpr (!std::is_integral_v<Acc>) {
                   transform_filter(call, std::get<Winograd>(plan.method), kernels, pool, memory);
                 }
               });
}

void adopt(Call& call, std::span<const std::byte> form, const Plan& plan) {
  if (plan.prepared_bytes == 0 || plan.prepared_bytes != std::ssize(form)) return;
  if (std::memcmp(form.data(), plan.stamp.data(), sizeof plan.stamp) != 0) return;
  call.problem.is_prepared = true;
  call.prepared = form.data() + sizeof plan.stamp;
}

}  // namespace jaxconv::cpu
