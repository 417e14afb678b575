#include "ops/rowwise/float32_kernels.hpp"

#include "cuda/rowwise/workspace.hpp"
#include "ops/cast.hpp"

namespace mixprec::ops {
namespace {

bool contains(KernelTypes types, DType dtype) {
  return types == KernelTypes::kWide ? WideTypes::contains(dtype) : dtype == DType::kFp32;
}

bool has_kernel_layout(const OpContext& ctx, const TensorView& view) {
  return view.is_dense() && (!ctx.on_gpu() || view.starts_on(kVectorBytes));
}

}  // namespace

TensorView with_axis_last(const TensorView& view, int axis) {
  if (axis == -1 || axis == view.ndim() - 1) return view;
  Dims order;
  for (int other = 0; other < view.ndim(); ++other)
    if (other != axis) order.push_back(other);
  return view.permuted(order + Dims{axis});
}

Elements kernel_input(OpContext& ctx, const TensorView& view, KernelTypes types) {
  if (contains(types, view.dtype())) return (has_kernel_layout(ctx, view) ? view : ctx.pack(view)).elements();
  const bool fits_bf16 = is_fp8(view.dtype()) && contains(types, DType::kBf16);
  return convert(ctx, view, fits_bf16 ? DType::kBf16 : DType::kFp32).elements();
}

KernelOutput::KernelOutput(OpContext& ctx, const OutputOptions& options, const Dims& shape, DType default_dtype,
                           KernelTypes types, int axis)
    : ctx_(ctx) {
  const DType dtype = options.dtype ? *options.dtype
                      : options.out ? ctx.dtype_of(options.name, *options.out)
                                    : default_dtype;
  target_ = ctx.output(options.out, shape, dtype, options.name);
  arranged_ = with_axis_last(target_, axis);
  staged_ = contains(types, dtype) ? ctx.stage(arranged_, has_kernel_layout(ctx, arranged_))
                                   : ctx.scratch(arranged_.shape, DType::kFp32);
}

TensorView KernelOutput::finish() const {
  if (staged_.item == target_.item) {
    ctx_.deliver(staged_, arranged_);
    return target_;
  }
  const TensorView converted = ctx_.stage(arranged_, has_kernel_layout(ctx_, arranged_));
  if (target_.dtype() == DType::kFp64)
    launch_elementwise(ctx_, {.function = ElementwiseFunction::kToFloat64,
                              .x = elements(),
                              .out = converted.elements(),
                              .count = staged_.size()});
  else
    convert_into(ctx_, staged_, target_.dtype(), converted);
  ctx_.deliver(converted, arranged_);
  return target_;
}

void launch_rowwise(OpContext& ctx, RowwiseOp op) {
  for (Elements* array : {&op.dy, &op.out})
    if (!array->data) array->type = op.x.type;
  if (ctx.on_gpu()) {
    int64_t bytes = 0;
    ctx.with_gpu(ctx.device(), [&] { bytes = cuda::rowwise_workspace_bytes(op, ctx.stream()); });
    op.workspace = ctx.workspace(bytes);
  }
  ctx.launch(op);
}

void launch_elementwise(OpContext& ctx, ElementwiseOp op) {
  const bool reduces = op.function == ElementwiseFunction::kSquaredError && op.reduction != Reduction::kNone;
  if (op.count == 0 && !reduces) return;
  if (!op.target.data) op.target.type = op.x.type;
  if (reduces && ctx.on_gpu()) op.workspace = ctx.workspace(cuda::kTotalWorkspaceBytes);
  ctx.launch(op);
}

}  // namespace mixprec::ops
