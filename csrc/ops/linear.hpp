// Each pass of an fp8 linear layer as one operator. It has the bits of the separate casts and GEMMs, but operands that
// only this pass uses stay in scratch memory and never become arrays.
#pragma once

#include "ops/matmul/matmul.hpp"
#include "ops/quantize.hpp"

namespace mixprec::ops {

// How each tensor is quantised. Their scales come from their own amaxes.
struct LinearRecipe {
  QuantizeOptions input, weight, gradient;
};

// The transposed operands that the backward pass needs. Their codes are held as bytes.
struct LinearSaved {
  std::optional<QuantizedView> input_t, weight_t;
};

struct LinearGradients {
  std::optional<TensorView> dx, dw, dbias;
};

// A pass's first operand, cast beforehand, with its codes held as bytes. The array that it stands for gives only its
// shape then.
struct LinearCasts {
  QuantizedView rows;
  std::optional<QuantizedView> transposed;
};

// One of the backward GEMMs. With a `total`, which is contiguous, it adds to that.
struct GradientGemm {
  MatmulOptions options;
  Out total;
};

// Casts an input that several layers share.
LinearCasts linear_cast(OpContext& ctx, const TensorView& x, const QuantizeOptions& options, bool transposes);

// y = x @ weight.T + bias. `saved` gets the new operands of the gradients that are needed.
TensorView linear_forward(OpContext& ctx, const TensorView& x, const std::optional<LinearCasts>& casts,
                          const TensorView& weight, const std::optional<TensorView>& bias, const LinearRecipe& recipe,
                          const MatmulOptions& fprop, bool needs_dx, bool needs_dw, LinearSaved& saved);

// Computes dx if `dgrad` is given, and dw if `wgrad` is. dbias is float32.
LinearGradients linear_backward(OpContext& ctx, const TensorView& dy, const std::optional<LinearCasts>& casts,
                                const LinearSaved& saved, const LinearRecipe& recipe,
                                const std::optional<GradientGemm>& dgrad, const std::optional<GradientGemm>& wgrad,
                                bool wants_dbias);

}  // namespace mixprec::ops
