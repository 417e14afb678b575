// Layer, RMS and group norm, and their gradients.
#pragma once

#include "ops/rowwise/float32_kernels.hpp"

namespace mixprec::ops {

enum class NormKind { kLayer, kRms, kGroup };

struct NormInputs {
  NormKind kind;
  TensorView x;
  std::optional<TensorView> weight, bias;
  Handle groups;  // Only a group norm reads it.
  double eps;
};

TensorView normalize(OpContext& ctx, const NormInputs& inputs, const OutputOptions& options);

// Returns dx, dweight and, except for an RMS norm, dbias. `options` are for dx.
std::vector<TensorView> normalize_backward(OpContext& ctx, const TensorView& dy, const NormInputs& inputs,
                                           const OutputOptions& options);

}  // namespace mixprec::ops
