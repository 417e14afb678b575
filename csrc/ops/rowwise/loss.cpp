#include "ops/rowwise/loss.hpp"

#include "ops/cast.hpp"
#include "ops/memory.hpp"

namespace mixprec::ops {
namespace {

// `shape` is that of the unreduced losses.
void check_dloss(OpContext& ctx, const Dloss& dloss, Reduction reduction, const Dims& shape) {
  // A scaler's scale is a NumPy array until it has met the caller's arrays.
  if (dloss.is_from_host_array && ctx.is_capturing())
    ctx.fail(
        "dloss is on the host, and a CUDA graph would freeze it; for a loss scale, call scaler.scale_loss(loss) first "
        "and then take scaler.scale_array afresh");
  if (!dloss.array) return;
  ctx.dtype_of("dloss", *dloss.array);
  if (dloss.array->size() == 1) return;
  if (reduction == Reduction::kNone)
    ctx.check_shape("dloss", *dloss.array, shape, "like the losses, or a scalar");
  else
    ctx.check_shape("dloss", *dloss.array, {}, "or a number; there is one for each loss only with reduction='none'");
}

LossGradient loss_gradient(OpContext& ctx, const Dloss& dloss) {
  if (!dloss.array) return {nullptr, false, to_float32(dloss.number)};
  char* values = kernel_input(ctx, *dloss.array, KernelTypes::kFloat32).data;
  return {reinterpret_cast<float*>(values), dloss.array->size() != 1};
}

Dims index_of(int64_t position, const Dims& shape) {
  Dims index = shape;
  for (int axis = shape.size() - 1; axis >= 0; position /= shape[axis--]) index[axis] = position % shape[axis];
  return index;
}

// Targets on the host are made dense, and their values are checked. Those on a GPU could be checked only by waiting.
void check_cross_entropy(OpContext& ctx, CrossEntropyInputs& inputs) {
  auto& [logits, targets, ignore_index, reduction] = inputs;
  ctx.dtype_of("logits", logits);
  ctx.check_min_axes("logits", logits, 1, "(..., classes)");
  const Dims shape = logits.shape.without_last(1);
  const int64_t rows = shape.product(), classes = logits.shape[-1];
  if (rows && !classes) ctx.fail("logits has shape ", logits.shape, "; pass at least one class");
  if (*targets.item != kInt32Item && *targets.item != kInt64Item)
    ctx.fail<TypeError>("targets has dtype ", *targets.item, "; pass int32 or int64 class numbers");
  ctx.check_shape("targets", targets, shape, "like logits without its last axis");

  if (targets.device != kCpu) return;
  if (!targets.is_dense()) targets = clone(ctx, targets, shape);
  const CrossEntropyArguments reader{targets.data, int(targets.item_bytes())};
  for (int64_t row = 0; row < rows; ++row)
    if (const int64_t target = reader.target(row); (target < 0 || target >= classes) && target != ignore_index)
      ctx.fail("targets holds ", target, " at index ", index_of(row, shape), "; pass classes from 0 to ", classes - 1,
               ", or ignore_index, which is ", ignore_index);
}

// What the forward and the backward pass have in common. There is at least one row.
RowwiseOp cross_entropy_op(OpContext& ctx, RowFunction function, const CrossEntropyInputs& inputs) {
  const auto& [logits, targets, ignore_index, reduction] = inputs;
  return {.function = function,
          .x = kernel_input(ctx, logits),
          .rows = targets.size(),
          .columns = logits.shape[-1],
          .cross_entropy = {ctx.dense(targets).data, int(targets.item_bytes()), ignore_index, reduction}};
}

void check_squared_error(const OpContext& ctx, const TensorView& x, const TensorView& target) {
  ctx.dtype_of("x", x);
  ctx.dtype_of("target", target);
  ctx.check_shape("target", target, x.shape, "like x");
}

}  // namespace

TensorView cross_entropy(OpContext& ctx, CrossEntropyInputs inputs, const OutputOptions& options) {
  check_cross_entropy(ctx, inputs);
  const Dims shape = inputs.reduction == Reduction::kNone ? inputs.targets.shape : Dims{};
  const KernelOutput loss(ctx, options, shape, DType::kFp32, KernelTypes::kFloat32);
  if (inputs.targets.size()) {
    RowwiseOp op = cross_entropy_op(ctx, RowFunction::kCrossEntropy, inputs);
    op.cross_entropy.loss = loss.staged().as<float>();
    launch_rowwise(ctx, op);
  } else {
    // The sum or the mean of nothing is the same for every loss, and the squared error's kernel takes a count of 0.
    launch_elementwise(ctx, {.function = ElementwiseFunction::kSquaredError,
                             .x = {nullptr, DType::kFp32},
                             .out = loss.elements(),
                             .reduction = inputs.reduction});
  }
  return loss.finish();
}

TensorView cross_entropy_backward(OpContext& ctx, const Dloss& dloss, CrossEntropyInputs inputs,
                                  const OutputOptions& options) {
  check_cross_entropy(ctx, inputs);
  check_dloss(ctx, dloss, inputs.reduction, inputs.targets.shape);
  const TensorView& logits = inputs.logits;
  if (const Out& out = options.out;
      out && out->data == logits.data && out->strides == logits.strides && out->item == logits.item)
    ctx.allow_overlap_with("logits");
  const KernelOutput dlogits(ctx, options, logits.shape, logits.dtype());
  if (inputs.targets.size()) {
    RowwiseOp op = cross_entropy_op(ctx, RowFunction::kCrossEntropyBackward, inputs);
    op.out = dlogits.elements();
    op.cross_entropy.dloss = loss_gradient(ctx, dloss);
    launch_rowwise(ctx, op);
  }
  return dlogits.finish();
}

TensorView mse_loss(OpContext& ctx, const TensorView& x, const TensorView& target, Reduction reduction,
                    const OutputOptions& options) {
  check_squared_error(ctx, x, target);
  const bool reduces = reduction != Reduction::kNone;
  const KernelOutput loss(ctx, options, reduces ? Dims{} : x.shape, DType::kFp32,
                          reduces ? KernelTypes::kFloat32 : KernelTypes::kWide);
  launch_elementwise(ctx, {.function = ElementwiseFunction::kSquaredError,
                           .x = kernel_input(ctx, x),
                           .target = kernel_input(ctx, target),
                           .out = loss.elements(),
                           .count = x.size(),
                           .reduction = reduction});
  return loss.finish();
}

TensorView mse_loss_backward(OpContext& ctx, const Dloss& dloss, const TensorView& x, const TensorView& target,
                             Reduction reduction, const OutputOptions& options) {
  check_squared_error(ctx, x, target);
  check_dloss(ctx, dloss, reduction, x.shape);
  const KernelOutput dx(ctx, options, x.shape, x.dtype());
  launch_elementwise(ctx, {.function = ElementwiseFunction::kSquaredErrorBackward,
                           .x = kernel_input(ctx, x),
                           .target = kernel_input(ctx, target),
                           .out = dx.elements(),
                           .count = x.size(),
                           .reduction = reduction,
                           .dloss = loss_gradient(ctx, dloss)});
  return dx.finish();
}

}  // namespace mixprec::ops
