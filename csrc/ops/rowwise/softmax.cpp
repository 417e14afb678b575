#include "ops/rowwise/softmax.hpp"

namespace mixprec::ops {
namespace {

// `dy` is null in a forward pass. In a backward pass, `x` is the forward pass's output.
TensorView along_axis(OpContext& ctx, RowFunction function, const TensorView& x, const TensorView* dy,
                      Handle axis_argument, const OutputOptions& options) {
  const char* name = dy ? "y" : "x";
  const DType dtype = ctx.dtype_of(name, x);
  ctx.check_min_axes(name, x, 1, "(..., n)");
  if (dy) {
    ctx.dtype_of("dy", *dy);
    ctx.check_shape("dy", *dy, x.shape, "like y");
  }
  const int axis = (ctx.integer("axis", axis_argument, -x.ndim(), x.ndim() - 1) + x.ndim()) % x.ndim();
  const KernelOutput result(ctx, options, x.shape, dtype, KernelTypes::kWide, axis);
  if (x.size())
    launch_rowwise(ctx, {.function = function,
                         .x = kernel_input(ctx, with_axis_last(x, axis)),
                         .dy = dy ? kernel_input(ctx, with_axis_last(*dy, axis)) : Elements{},
                         .out = result.elements(),
                         .rows = x.size() / x.shape[axis],
                         .columns = x.shape[axis]});
  return result.finish();
}

}  // namespace

TensorView softmax(OpContext& ctx, bool is_log, const TensorView& x, Handle axis, const OutputOptions& options) {
  return along_axis(ctx, is_log ? RowFunction::kLogSoftmax : RowFunction::kSoftmax, x, nullptr, axis, options);
}

TensorView softmax_backward(OpContext& ctx, bool is_log, const TensorView& dy, const TensorView& y, Handle axis,
                            const OutputOptions& options) {
  return along_axis(ctx, is_log ? RowFunction::kLogSoftmaxBackward : RowFunction::kSoftmaxBackward, y, &dy, axis,
                    options);
}

}  // namespace mixprec::ops
