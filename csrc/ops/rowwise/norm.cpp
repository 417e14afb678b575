#include "ops/rowwise/norm.hpp"

#include "ops/cast.hpp"

namespace mixprec::ops {
namespace {

// x as [samples, channels, spatial]. A row of the kernel is one group of one sample's channels.
struct NormShape {
  int64_t channels, groups = 1, spatial = 1;
};

NormShape grouped_shape(const OpContext& ctx, const TensorView& x, Handle groups_argument) {
  ctx.check_min_axes("x", x, 2, "(batch, channels, ...)");
  const int64_t channels = x.shape[1],
                groups = ctx.integer("groups", groups_argument, 1, std::max<int64_t>(channels, 1));
  if (channels % groups) ctx.fail("groups is ", groups, "; pass a divisor of x's ", channels, " channels");
  return {channels, groups, x.shape.without_first(2).product()};
}

NormShape checked_shape(const OpContext& ctx, const NormInputs& inputs) {
  const bool is_grouped = inputs.kind == NormKind::kGroup;
  ctx.dtype_of("x", inputs.x);
  if (!is_grouped) ctx.check_min_axes("x", inputs.x, 1, "(..., n)");
  const NormShape shape = is_grouped ? grouped_shape(ctx, inputs.x, inputs.groups) : NormShape{inputs.x.shape[-1]};
  const auto check_parameter = [&](const char* name, const std::optional<TensorView>& view) {
    if (!view) return;
    ctx.dtype_of(name, *view);
    ctx.check_shape(
        name, *view, {shape.channels},
        is_grouped ? "one for each of x's channels" : "like x's last axis (reshape both to normalise over several)");
  };
  check_parameter("weight", inputs.weight);
  check_parameter("bias", inputs.bias);
  return shape;
}

// What the forward and the backward pass have in common. x is not empty.
RowwiseOp norm_op(OpContext& ctx, RowFunction function, const NormInputs& inputs, const NormShape& shape,
                  Elements out) {
  const auto parameter = [&](const std::optional<TensorView>& view) {
    return view ? kernel_input(ctx, *view) : Elements{nullptr, DType::kFp32};
  };
  const int64_t columns = shape.channels / shape.groups * shape.spatial;
  return {.function = function,
          .x = kernel_input(ctx, inputs.x),
          .out = out,
          .rows = inputs.x.size() / columns,
          .columns = columns,
          .norm = {parameter(inputs.weight), parameter(inputs.bias), to_float32(inputs.eps),
                   inputs.kind != NormKind::kRms, shape.groups, shape.spatial}};
}

}  // namespace

TensorView normalize(OpContext& ctx, const NormInputs& inputs, const OutputOptions& options) {
  const NormShape shape = checked_shape(ctx, inputs);
  const KernelOutput y(ctx, options, inputs.x.shape, inputs.x.dtype());
  if (inputs.x.size()) launch_rowwise(ctx, norm_op(ctx, RowFunction::kNorm, inputs, shape, y.elements()));
  return y.finish();
}

std::vector<TensorView> normalize_backward(OpContext& ctx, const TensorView& dy, const NormInputs& inputs,
                                           const OutputOptions& options) {
  const NormShape shape = checked_shape(ctx, inputs);
  ctx.dtype_of("dy", dy);
  ctx.check_shape("dy", dy, inputs.x.shape, "like x");
  const KernelOutput dx(ctx, options, dy.shape, inputs.x.dtype());
  const TensorView dweight = ctx.output({}, {shape.channels}, DType::kFp32);
  std::optional<TensorView> dbias;
  if (inputs.kind != NormKind::kRms) dbias = ctx.output({}, {shape.channels}, DType::kFp32);

  if (dy.size()) {
    RowwiseOp op = norm_op(ctx, RowFunction::kNormBackward, inputs, shape, dx.elements());
    op.dy = kernel_input(ctx, dy);
    op.norm.dweight = dweight.as<float>();
    op.norm.dbias = dbias ? dbias->as<float>() : nullptr;
    launch_rowwise(ctx, op);
  } else {
    ctx.clear(dweight);
    if (dbias) ctx.clear(*dbias);
  }
  if (dbias) return {dx.finish(), dweight, *dbias};
  return {dx.finish(), dweight};
}

}  // namespace mixprec::ops
