#include "cpu/handlers.h"

#include <algorithm>
#include <utility>

#include "cpu/run.h"
#include "handler.h"

namespace jaxconv::cpu {
namespace {

template <Pass kPass>
ffi::Error handle(ffi::ThreadPool threads, ffi::RemainingArgs operands,
                  ffi::Result<ffi::AnyBuffer> result, ffi::Dictionary attributes) {
  return guarded([&] {
    const auto [call, algorithm] = decode(kPass, operands, *result, attributes);
    run(call, algorithm,
        {std::max(1, static_cast<int>(threads.num_threads())),
         [&](std::function<void()> task) { threads.Schedule(std::move(task)); }});
  });
}

auto signature() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().Ret<ffi::AnyBuffer>().Attrs();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxconv_cpu_fprop, handle<Pass::kFprop>, signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxconv_cpu_dgrad, handle<Pass::kDgrad>, signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxconv_cpu_wgrad, handle<Pass::kWgrad>, signature());

}  // namespace jaxconv::cpu
