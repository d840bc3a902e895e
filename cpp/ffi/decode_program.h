// Decodes the custom calls that hold a program.
//
// The attribute `code` has six numbers for each instruction: its Op, its immediate and its
// operands. `domain` has the samples, the pixels and the channels. A program's own operands and
// results have those three axes, each whole or of size 1, and are numbered in that order.
#pragma once

#include "core/pooling.h"
#include "core/program.h"
#include "ffi/frame.h"

namespace jaxconv {

Element element_of(ffi::AnyBuffer buffer);

Program decode_program(const Frame& frame);

// Its operands follow those of the pass. The first result is the pass's, in its own shape, which
// the program may load and then overwrite.
Program decode_tail_program(const Frame& frame, size_t first_operand, const Problem& problem);

struct FusedMaxPool {
  MaxPool head;
  Program tail;

  void for_each_address(const auto& visit) {
    head.for_each_address(visit);
    tail.for_each_address(visit);
  }
};

// Max pooling's gradient, with the operands, the results and the attributes of a tail after its
// own.
FusedMaxPool decode_fused_max_pool_gradient(const Frame& frame);

}  // namespace jaxconv
