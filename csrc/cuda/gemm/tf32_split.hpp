// The pass that splits a float32 operand for the 3xTF32 kernels. numerics/tf32x3.hpp has the arithmetic and the layout.
#pragma once

#include "cuda/runtime/runtime.hpp"

namespace mixprec::cuda {

struct Tf32SplitOp {
  const char* values;
  int64_t matrices, rows, k;
  int64_t matrix_stride, row_stride, k_stride;  // Those of `values`, in bytes. They may be any multiples of 4.
  char* terms;                                  // The rows of all the matrices, one after another.
  int64_t pitch_bytes;                          // That of `terms`, which is a multiple of 16.
};

void split_into_tf32(const Tf32SplitOp& op, Stream stream);

}  // namespace mixprec::cuda
