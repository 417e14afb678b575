// The products of a convolution that has passed every check. Images are viewed as (N, H, W, C), whatever their strides,
// and no length is zero.
#pragma once

#include "ops/matmul/problem.hpp"
#include "ops/params/conv.hpp"

namespace mixprec::ops {

class ConvProducts {
 public:
  ConvProducts(OpContext& ctx, DType compute, int groups, const MatmulOptions& options)
      : ctx_(ctx), compute_(compute), groups_(groups), options_(options) {}

  // Images as the products below take them: on the device that computes, in the compute type, with their channels
  // contiguous and padded. tf32 is not yet rounded, nor float32 split.
  TensorView lay_out_images(const TensorView& images) const;
  // The same for filters of (groups, K, R, S, C), which become matrices of (groups, K, R * S * C).
  TensorView lay_out_filters(const TensorView& filters) const;

  // out = windows * filters^T + bias. `out` may be any view, on any device.
  void convolve(const TensorView& images, WindowAxis y, WindowAxis x, const TensorView& filters,
                const std::optional<TensorView>& bias, const TensorView& out) const;

  // dweight = dy^T * windows, where `dweight` is any view of (groups, K, R, S, C).
  void weight_gradient(const TensorView& images, WindowAxis y, WindowAxis x, const TensorView& dy,
                       const TensorView& dweight) const;

 private:
  bool on_tensor_cores() const { return options_.emulate || ctx_.on_gpu(); }
  bool is_tf32x3() const { return on_tensor_cores() && compute_ == DType::kFp32; }
  bool has_implicit_gemm(const Windows& windows) const;
  TensorView in_compute_type(const TensorView& view) const;
  TensorView with_padded_channels(const TensorView& images) const;
  int64_t panel_rows(const TensorView& images, const Windows& windows) const;
  void multiply(const TensorView& a, const TensorView& b, const std::optional<TensorView>& bias,
                const TensorView& out) const;
  ConvOp implicit_gemm(const Windows& windows, const TensorView& b, const std::optional<TensorView>& bias,
                       const TensorView& out) const;
  std::optional<TensorView> as_output(const TensorView& images) const;
  void convolve_implicitly(TensorView images, WindowAxis y, WindowAxis x, TensorView filters,
                           const std::optional<TensorView>& biases, const TensorView& out) const;
  void multiply_splits(const TensorView& images, const Windows& windows, const TensorView& dy, int64_t split_rows,
                       const TensorView& partials) const;

  OpContext& ctx_;
  const DType compute_;
  const int groups_;
  const MatmulOptions& options_;
};

}  // namespace mixprec::ops
