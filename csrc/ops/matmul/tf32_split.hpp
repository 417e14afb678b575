// The operands of compute="fp32", as the GPU's kernels load them.
#pragma once

#include "ops/context.hpp"

namespace mixprec::ops {

// Splits a stack of float32 matrices on the call's GPU into scratch memory. It may have any strides. The result's rows
// are contiguous, start on 16 bytes, and have tf32x3::words_in(K) words.
TensorView split_into_tf32(OpContext& ctx, const TensorView& stack);

}  // namespace mixprec::ops
