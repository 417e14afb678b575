// Two-dimensional convolutions and their gradients. Shapes are PyTorch's: x is (N, C, H, W) or (C, H, W), and the
// weight is (K, C / groups, R, S).
#pragma once

#include <array>

#include "ops/matmul/matmul.hpp"

namespace mixprec::ops {

// No length, stride or padding of an image may be larger, so that positions in it fit 32 bits.
constexpr int64_t kMostImageLength = 1 << 24;

struct ConvOptions {
  using Pair = std::array<int64_t, 2>;  // For the height and the width.

  Pair stride, dilation;
  std::optional<Pair> padding;  // Empty for "same".
  int64_t groups;
  MatmulOptions product;  // Of these, the types, `emulate` and `blas` count.
};

TensorView conv2d(OpContext& ctx, const TensorView& x, const TensorView& weight, const std::optional<TensorView>& bias,
                  const ConvOptions& options, const Out& out);

// Those of x, the weight and the bias, where `wanted` says so.
using ConvGradients = std::array<std::optional<TensorView>, 3>;
ConvGradients conv2d_backward(OpContext& ctx, const TensorView& dy, const TensorView& x, const TensorView& weight,
                              const ConvOptions& options, std::array<bool, 3> wanted);

}  // namespace mixprec::ops
