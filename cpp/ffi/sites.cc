#include "ffi/sites.h"

namespace jaxconv {
namespace {

// The length comes first, so that no two calls have one signature.
void append(std::string& signature, int kind, const void* data, size_t bytes) {
  const uint64_t header = bytes << 16U | static_cast<unsigned>(kind);
  signature.append(reinterpret_cast<const char*>(&header), sizeof header);
  signature.append(static_cast<const char*>(data), bytes);
}

void append_attribute(std::string& signature, XLA_FFI_AttrType type, const void* value) {
  const auto append_numbers = [&](XLA_FFI_DataType dtype, const void* data, size_t count) {
    const size_t bytes = count * ffi::ByteWidth(static_cast<ffi::DataType>(dtype));
    append(signature, type << 8U | dtype, data, bytes);
  };
  if (type == XLA_FFI_AttrType_SCALAR) {
    const auto* scalar = static_cast<const XLA_FFI_Scalar*>(value);
    append_numbers(scalar->dtype, scalar->value, 1);
  } else if (type == XLA_FFI_AttrType_ARRAY) {
    const auto* array = static_cast<const XLA_FFI_Array*>(value);
    append_numbers(array->dtype, array->data, array->size);
  } else {  // No handler reads a dictionary.
    const auto* text = static_cast<const XLA_FFI_ByteSpan*>(value);
    const bool is_text = type == XLA_FFI_AttrType_STRING;
    append(signature, type << 8U, is_text ? text->ptr : "", is_text ? text->len : 0);
  }
}

XLA_FFI_Buffer& nth_buffer(const XLA_FFI_CallFrame& call, int64_t n) {
  void* buffer = n < call.args.size ? call.args.args[n] : call.rets.rets[n - call.args.size];
  return *static_cast<XLA_FFI_Buffer*>(buffer);
}

}  // namespace

void append_signature(const XLA_FFI_CallFrame& call, std::string& signature) {
  const int64_t counts[] = {call.args.size, call.rets.size};
  append(signature, 0, counts, sizeof counts);
  for (int64_t n = 0; n < call.args.size + call.rets.size; ++n) {
    const XLA_FFI_Buffer& buffer = nth_buffer(call, n);
    append(signature, buffer.dtype, buffer.dims, buffer.rank * sizeof(int64_t));
  }
  for (int64_t n = 0; n < call.attrs.size; ++n) {
    const std::string_view name(call.attrs.names[n]->ptr, call.attrs.names[n]->len);
    if (name == "image") continue;  // A generated kernel's digest stands for its machine code.
    append(signature, 0, name.data(), name.size());
    append_attribute(signature, call.attrs.types[n], call.attrs.attrs[n]);
    if (name == "_checksum") break;  // It stands for those that follow. Older exports lack it.
  }
}

StandIns::StandIns(const XLA_FFI_CallFrame& call)
    : buffers_(call.args.size + call.rets.size), pointers_(buffers_.size()), call_(call) {
  for (int64_t n = 0; n < std::ssize(buffers_); ++n) {
    buffers_[n] = nth_buffer(call, n);
    buffers_[n].data = reinterpret_cast<void*>(n + 1);  // NOLINT(performance-no-int-to-ptr)
    pointers_[n] = &buffers_[n];
  }
  call_.args.args = pointers_.data();
  call_.rets.rets = pointers_.data() + call.args.size;
}

void* address_of(const XLA_FFI_CallFrame& call, uintptr_t number) {
  return number == 0 ? nullptr : nth_buffer(call, static_cast<int64_t>(number) - 1).data;
}

}  // namespace jaxconv
