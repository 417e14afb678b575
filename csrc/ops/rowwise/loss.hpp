// Cross-entropy, the mean squared error, and their gradients.
#pragma once

#include "ops/rowwise/float32_kernels.hpp"

namespace mixprec::ops {

// The gradient of the loss, which is an array or else a number.
struct Dloss {
  std::optional<TensorView> array;
  double number = 0;
  bool is_from_host_array = false;  // The number was read from an array, whose value may change between calls.
};

struct CrossEntropyInputs {
  TensorView logits;
  TensorView targets;  // They may be on the host while the logits are on a GPU.
  int64_t ignore_index;
  Reduction reduction;
};

TensorView cross_entropy(OpContext& ctx, CrossEntropyInputs inputs, const OutputOptions& options);
TensorView cross_entropy_backward(OpContext& ctx, const Dloss& dloss, CrossEntropyInputs inputs,
                                  const OutputOptions& options);

TensorView mse_loss(OpContext& ctx, const TensorView& x, const TensorView& target, Reduction reduction,
                    const OutputOptions& options);
TensorView mse_loss_backward(OpContext& ctx, const Dloss& dloss, const TensorView& x, const TensorView& target,
                             Reduction reduction, const OutputOptions& options);

}  // namespace mixprec::ops
