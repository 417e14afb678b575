// SwiGLU and its gradients, as arrays or quantised.
#pragma once

#include <array>
#include <vector>

#include "ops/quantize.hpp"
#include "ops/rowwise/float32_kernels.hpp"

namespace mixprec::ops {

// With `dy`, the results are the gradients of gate and up. Without it, the one result is the output.
struct SwigluInputs {
  TensorView gate, up;
  std::optional<TensorView> dy;

  int result_count() const { return dy ? 2 : 1; }
};

std::vector<TensorView> swiglu(OpContext& ctx, const SwigluInputs& inputs, const std::array<OutputOptions, 2>& options);

// Gives each result, with its leading axes merged, quantised to e4m3 in blocks of 1 x 128, followed by its transpose,
// with the codes held as bytes. The bits are those of `swiglu` and then `quantize_with_transpose`, but 16-bit results
// are never stored.
std::vector<QuantizedView> quantize_swiglu(OpContext& ctx, const SwigluInputs& inputs, const ScaleRule& scale_rule);

}  // namespace mixprec::ops
