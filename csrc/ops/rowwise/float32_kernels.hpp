// How arrays reach the rowwise and elementwise kernels, which compute in float32 and store float32, bf16 or fp16.
#pragma once

#include "ops/context.hpp"
#include "ops/params/rowwise.hpp"

namespace mixprec::ops {

// The result's dtype is `dtype`, else that of `out`, else the operator's default.
struct OutputOptions {
  Out out;
  std::optional<DType> dtype;
  std::string_view name = "out";
};

// The dtypes that a kernel takes for one of its arrays. Any other dtype is converted on the way in or out.
enum class KernelTypes { kWide, kFloat32 };

TensorView with_axis_last(const TensorView& view, int axis);

// An input, contiguous and aligned.
Elements kernel_input(OpContext& ctx, const TensorView& view, KernelTypes types = KernelTypes::kWide);

// An output, and the memory that the kernel writes in its place if it cannot write there.
class KernelOutput {
 public:
  // The kernel sees the output with `axis` last.
  KernelOutput(OpContext& ctx, const OutputOptions& options, const Dims& shape, DType default_dtype,
               KernelTypes types = KernelTypes::kWide, int axis = -1);

  const TensorView& staged() const { return staged_; }
  Elements elements() const { return staged_.elements(); }
  TensorView finish() const;  // Call it after the launch. It returns the output.

 private:
  OpContext& ctx_;
  TensorView target_, arranged_, staged_;
};

// These fill in the op's workspace, and the dtype of the arrays that it does not have.
void launch_rowwise(OpContext& ctx, RowwiseOp op);
void launch_elementwise(OpContext& ctx, ElementwiseOp op);

}  // namespace mixprec::ops
