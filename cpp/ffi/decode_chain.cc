#include "ffi/decode_chain.h"

#include <algorithm>
#include <string>
#include <vector>

#include "core/names.h"
#include "ffi/decode.h"
#include "ffi/decode_pooling.h"
#include "ffi/decode_program.h"
#include "ffi/table.h"

namespace jaxconv {
namespace {

XLA_FFI_Buffer buffer_of(ffi::AnyBuffer like, Extents shape, void* data) {
  return {.struct_size = XLA_FFI_Buffer_STRUCT_SIZE,
          .extension_start = nullptr,
          .dtype = static_cast<XLA_FFI_DataType>(like.element_type()),
          .data = data,
          .rank = std::ssize(shape),
          .dims = const_cast<int64_t*>(shape.data())};
}

XLA_FFI_Buffer buffer_of(ffi::AnyBuffer buffer) {
  return buffer_of(buffer, shape_of(buffer), buffer.untyped_data());
}

Stage decode_stage(const Frame& frame) {
  if (frame.get<bool>("pools")) {
    const Problem windows = decode_windows(frame, false);
    require(frame.operands.size() == 1 && frame.results.size() == 1,
            "a pooling stage has one operand and one result");
    const Epilogue plain{.result = frame.result(0).untyped_data(), .type = windows.type};
    return {{windows, frame.operand(0).untyped_data(), nullptr, plain}, true};
  }
  const auto others = static_cast<size_t>(frame.get<int64_t>("tail_operands"));
  Stage stage{decode(Pass::kFprop, kNewestVersion, frame, kActivationNames, {others}).call};
  const Problem& problem = stage.call.problem;
  require(problem.replicas == 1 && !problem.empty() && problem.rank == kTunedRank &&
              !problem.channels_first && !stage.call.epilogue.c,
          "a stage needs one filter, up to 3 spatial axes, its channels last, and no c");
  if (!frame.get<bool>("has_tail")) return stage;
  stage.tail = decode_tail_program(frame, frame.operands.size() - others, problem);
  require(std::ranges::none_of(stage.tail->code, reduces_pixels, &Instruction::op) &&
              (stage.tail->samples == 1 || stage.tail->samples == problem.batch),
          "a stage's tail must have the stage's samples, and must not reduce pixels");
  return stage;
}

// As if it were a call of its own, with these arrays.
Stage decode_stage(std::vector<XLA_FFI_Buffer> operands, std::vector<XLA_FFI_Buffer> results,
                   ffi::Dictionary attributes) {
  std::vector<void*> addresses;
  addresses.reserve(operands.size() + results.size());
  for (auto* buffers : {&operands, &results}) {
    for (XLA_FFI_Buffer& each : *buffers) addresses.push_back(&each);
  }
  std::vector operand_kinds(operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector result_kinds(results.size(), XLA_FFI_RetType_BUFFER);
  const XLA_FFI_Args args{XLA_FFI_Args_STRUCT_SIZE, nullptr, std::ssize(operands),
                          operand_kinds.data(), addresses.data()};
  const XLA_FFI_Rets rets{XLA_FFI_Rets_STRUCT_SIZE, nullptr, std::ssize(results),
                          result_kinds.data(), addresses.data() + operands.size()};
  return decode_stage({ffi::RemainingArgs(&args, 0), ffi::RemainingRets(&rets, 0), attributes});
}

bool can_be_cut(const Axis& axis) {
  return axis.border == Border::kZeros && axis.pad >= 0 && axis.pad <= axis.reach() &&
         (axis.output - 1) * axis.stride - axis.pad < axis.input;
}

}  // namespace

Chain decode_chain(const Frame& frame) {
  const auto stages = frame.get<int64_t>("stages");
  const auto rank = frame.get<int64_t>("rank");
  require(stages > 0 && rank > 0 && rank <= kTunedRank,
          "a chain needs stages, and 1 to 3 spatial axes");
  Chain chain{{},
              static_cast<int>(kTunedRank - rank),
              frame.get<int64_t>("band_samples"),
              frame.get<int64_t>("band_rows")};

  const ffi::AnyBuffer x = frame.operand(0);
  XLA_FFI_Buffer image = buffer_of(x);
  size_t next = 1;
  for (int64_t n = 0; n < stages; ++n) {
    const Frame own{frame.operands, frame.results,
                    frame.get<ffi::Dictionary>("stage" + std::to_string(n))};
    std::vector operands{image};
    for (auto left = own.get<int64_t>("operands"); left > 0; --left)
      operands.push_back(buffer_of(frame.operand(next++)));
    std::vector<XLA_FFI_Buffer> results;
    if (n + 1 < stages) {
      results.push_back(image = buffer_of(x, own.per_axis("y"), nullptr));
    } else {
      for (size_t i = 0; i < frame.results.size(); ++i)
        results.push_back(buffer_of(frame.result(i)));
    }
    const Stage& stage = chain.stages.emplace_back(decode_stage(operands, results, own.attributes));
    require(std::ssize(own.per_axis("stride")) == rank &&
                can_be_cut(stage.call.problem.axes[chain.axis]),
            "along a chain's first axis, every window must hold a pixel, and the padding must be "
            "zeros");
  }
  require(next == frame.operands.size(), "there are more operands than the attributes name");

  const Problem& last = chain.stages.back().call.problem;
  const int64_t rows = last.axes[chain.axis].output;
  require(chain.band_samples > 0 && chain.band_samples <= last.batch && chain.band_rows > 0 &&
              chain.band_rows <= rows && (chain.band_samples == 1 || chain.band_rows == rows),
          "a band must be some rows of one sample, or some whole samples");
  return chain;
}

}  // namespace jaxconv
