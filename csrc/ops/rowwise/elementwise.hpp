// Functions of each element of one array, such as exp.
//
// This operator and its binding serve every such function. docs/internals/extending.md says how to add one.
#pragma once

#include "ops/rowwise/float32_kernels.hpp"

namespace mixprec::ops {

// Only kPow reads `exponent`.
TensorView elementwise(OpContext& ctx, ElementwiseFunction function, const TensorView& x, double exponent,
                       const OutputOptions& options);

}  // namespace mixprec::ops
