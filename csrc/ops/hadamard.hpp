#pragma once

#include "ops/context.hpp"

namespace mixprec::ops {

// The transpose of the matrix x in bf16. Its rows are padded with zeros to a multiple of 16, and each run of 16 goes
// through numerics/hadamard.hpp.
TensorView hadamard_transpose(OpContext& ctx, const TensorView& x);

}  // namespace mixprec::ops
