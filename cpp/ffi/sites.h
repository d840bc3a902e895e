// Decodes a call once for each place in a program.
//
// Two calls that differ only in their buffers' addresses decode alike. So a call is decoded with
// numbers that stand in for the addresses, and later calls only put their own in.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "core/recent.h"
#include "ffi/frame.h"

namespace jaxconv {

// Appends all that a call says but for its addresses.
void append_signature(const XLA_FFI_CallFrame& call, std::string& signature);

// A call's operands and then its results, whose addresses are their numbers, from 1 on.
class StandIns {
 public:
  explicit StandIns(const XLA_FFI_CallFrame& call);
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;

  Frame frame() const { return Frame::of(call_); }

 private:
  std::vector<XLA_FFI_Buffer> buffers_;
  std::vector<void*> pointers_;
  XLA_FFI_CallFrame call_;
};

// It is null for the number 0.
void* address_of(const XLA_FFI_CallFrame& call, uintptr_t number);

// `kDecode` takes a Frame, and must read no buffer. What it gives has `for_each_address`, and holds
// no view of the frame. The result is this thread's, until its next call with that `kDecode`.
template <auto kDecode>
auto& decoded_once(const XLA_FFI_CallFrame& call) {
  struct Site {
    decltype(kDecode(std::declval<Frame>())) decoded;
    std::vector<uintptr_t> numbers;
  };
  thread_local struct {
    std::string signature;
    Recent<std::string, Site> sites;
  } own;

  own.signature.clear();
  append_signature(call, own.signature);
  Site& site = own.sites.get(own.signature, [&] {
    Site made{kDecode(StandIns(call).frame()), {}};
    made.decoded.for_each_address(
        [&](auto* address) { made.numbers.push_back(reinterpret_cast<uintptr_t>(address)); });
    return made;
  });
  auto number = site.numbers.begin();
  site.decoded.for_each_address(
      [&]<class T>(T*& address) { address = static_cast<T*>(address_of(call, *number++)); });
  return site.decoded;
}

}  // namespace jaxconv
