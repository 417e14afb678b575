#include "ops/linear.hpp"

#include "ops/reduce.hpp"

namespace mixprec::ops {
namespace {

Dims matrix_shape(const Dims& shape) { return {shape.without_last(1).product(), shape[-1]}; }

TensorView as_matrix(OpContext& ctx, const TensorView& x) {
  const std::optional<TensorView> matrix = x.reshaped(matrix_shape(x.shape));
  return matrix ? *matrix : *ctx.pack(x).reshaped(matrix_shape(x.shape));
}

QuantizedView scratch_operand(OpContext& ctx, const Dims& shape, const QuantizeOptions& options) {
  const Tiling tiling(shape, options.block);
  return {ctx.scratch(shape, options.dtype),
          ctx.scratch({tiling.scale_count}, DType::kFp32).restrided(tiling.scale_shape, tiling.scale_strides),
          options.block};
}

QuantizedView as_codes(QuantizedView bytes, const QuantizeOptions& options) {
  bytes.codes.item = &item_type(options.dtype);
  return bytes;
}

// With `transposed`, it also casts x.T into that.
QuantizedView cast_operand(OpContext& ctx, const TensorView& x, const QuantizeOptions& options,
                           const std::optional<QuantizedView>& transposed) {
  QuantizedView operand = scratch_operand(ctx, x.shape, options);
  if (transposed)
    quantize_with_transpose_into(ctx, x, options, operand, as_codes(*transposed, options));
  else
    quantize_into(ctx, x, options, operand);
  return operand;
}

// a @ b.T + bias. Its leading axes are `rows`.
TensorView gemm(OpContext& ctx, const QuantizedView& a, const QuantizedView& b, const std::optional<TensorView>& bias,
                const MatmulOptions& options, const Dims& rows) {
  TensorView result = ctx.output({}, rows + Dims{b.codes.shape[0]}, *options.out_dtype);
  const QuantizedView right = b.transposed();
  matmul(ctx, {a.codes, a.scales, a.block}, {right.codes, right.scales, right.block}, bias, options,
         result.reshaped(matrix_shape(result.shape)));
  return result;
}

}  // namespace

TensorView linear_forward(OpContext& ctx, const TensorView& x, const TensorView& weight,
                          const std::optional<TensorView>& bias, const LinearRecipe& recipe, const MatmulOptions& fprop,
                          bool needs_dx, bool needs_dw, LinearSaved& saved) {
  const TensorView rows = as_matrix(ctx, x);
  if (needs_dw) saved.input_t = new_quantized(ctx, rows.transposed().shape, kByteItem, recipe.input.block);
  if (needs_dx) saved.weight_t = new_quantized(ctx, weight.transposed().shape, kByteItem, recipe.weight.block);
  const QuantizedView a = cast_operand(ctx, rows, recipe.input, saved.input_t);
  const QuantizedView b = cast_operand(ctx, weight, recipe.weight, saved.weight_t);
  return gemm(ctx, a, b, bias, fprop, x.shape.without_last(1));
}

LinearGradients linear_backward(OpContext& ctx, const TensorView& dy, const LinearSaved& saved,
                                const LinearRecipe& recipe, const MatmulOptions* dgrad, const MatmulOptions* wgrad,
                                bool wants_dbias) {
  const TensorView rows = as_matrix(ctx, dy);
  LinearGradients gradients;
  if (dgrad || wgrad) {
    std::optional<QuantizedView> dy_t;
    if (wgrad) dy_t = scratch_operand(ctx, rows.transposed().shape, recipe.gradient);
    const QuantizedView dy_rows = cast_operand(ctx, rows, recipe.gradient, dy_t);
    if (dgrad)
      gradients.dx =
          gemm(ctx, dy_rows, as_codes(saved.weight_t.value(), recipe.weight), {}, *dgrad, dy.shape.without_last(1));
    if (wgrad)
      gradients.dw = gemm(ctx, *dy_t, as_codes(saved.input_t.value(), recipe.input), {}, *wgrad, {rows.shape[1]});
  }
  if (wants_dbias)
    gradients.dbias = sum(ctx, rows, {.result = SumOp::kSum, .axes = Dims{0}, .method = SumOp::kPairwise}, {});
  return gradients;
}

}  // namespace mixprec::ops
