// Softmax, log-softmax and their gradients.
#pragma once

#include "ops/rowwise/float32_kernels.hpp"

namespace mixprec::ops {

TensorView softmax(OpContext& ctx, bool is_log, const TensorView& x, Handle axis, const OutputOptions& options);
TensorView softmax_backward(OpContext& ctx, bool is_log, const TensorView& dy, const TensorView& y, Handle axis,
                            const OutputOptions& options);

}  // namespace mixprec::ops
