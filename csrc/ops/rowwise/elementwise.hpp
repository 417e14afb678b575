// Functions of each element of one array, such as exp.
//
// This operator and its binding serve every such function. A new one needs its arithmetic in numerics/elementary.hpp,
// an ElementwiseFunction with its case in {cpu,cuda}/rowwise/elementwise.*, a row in bindings/ops/rowwise.cpp, and a
// Python function in _ops/elementwise.py.
#pragma once

#include "ops/rowwise/float32_kernels.hpp"

namespace mixprec::ops {

// Only kPow reads `exponent`.
TensorView elementwise(OpContext& ctx, ElementwiseFunction function, const TensorView& x, double exponent,
                       const OutputOptions& options);

}  // namespace mixprec::ops
