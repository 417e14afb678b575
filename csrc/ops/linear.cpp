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
void cast_into(OpContext& ctx, const TensorView& x, const QuantizeOptions& options, const QuantizedView& operand,
               const std::optional<QuantizedView>& transposed) {
  if (transposed)
    quantize_with_transpose_into(ctx, x, options, operand, as_codes(*transposed, options));
  else
    quantize_into(ctx, x, options, operand);
}

QuantizedView cast_operand(OpContext& ctx, const TensorView& x, const QuantizeOptions& options,
                           const std::optional<QuantizedView>& transposed) {
  QuantizedView operand = scratch_operand(ctx, x.shape, options);
  cast_into(ctx, x, options, operand, transposed);
  return operand;
}

// a @ b.T + bias, as a new array whose leading axes are `rows`, or else added to `total`.
TensorView gemm(OpContext& ctx, const QuantizedView& a, const QuantizedView& b, const std::optional<TensorView>& bias,
                const MatmulOptions& options, const Dims& rows, const Out& total = {}) {
  TensorView result = total ? *total : ctx.output({}, rows + Dims{b.codes.shape[0]}, *options.out_dtype);
  const QuantizedView right = b.transposed();
  matmul(ctx, {a.codes, a.scales, a.block}, {right.codes, right.scales, right.block}, bias, options,
         result.reshaped(matrix_shape(result.shape)).value());
  return result;
}

}  // namespace

LinearCasts linear_cast(OpContext& ctx, const TensorView& x, const QuantizeOptions& options, bool transposes) {
  const TensorView rows = as_matrix(ctx, x);
  LinearCasts casts{new_quantized(ctx, rows.shape, kByteItem, options.block)};
  if (transposes) casts.transposed = new_quantized(ctx, rows.transposed().shape, kByteItem, options.block);
  cast_into(ctx, rows, options, as_codes(casts.rows, options), casts.transposed);
  return casts;
}

TensorView linear_forward(OpContext& ctx, const TensorView& x, const std::optional<LinearCasts>& casts,
                          const TensorView& weight, const std::optional<TensorView>& bias, const LinearRecipe& recipe,
                          const MatmulOptions& fprop, bool needs_dx, bool needs_dw, LinearSaved& saved) {
  if (needs_dw && !casts)
    saved.input_t = new_quantized(ctx, {x.shape[-1], matrix_shape(x.shape)[0]}, kByteItem, recipe.input.block);
  if (needs_dx) saved.weight_t = new_quantized(ctx, weight.transposed().shape, kByteItem, recipe.weight.block);
  const QuantizedView a =
      casts ? as_codes(casts->rows, recipe.input) : cast_operand(ctx, as_matrix(ctx, x), recipe.input, saved.input_t);
  const QuantizedView b = cast_operand(ctx, weight, recipe.weight, saved.weight_t);
  return gemm(ctx, a, b, bias, fprop, x.shape.without_last(1));
}

LinearGradients linear_backward(OpContext& ctx, const TensorView& dy, const std::optional<LinearCasts>& casts,
                                const LinearSaved& saved, const LinearRecipe& recipe,
                                const std::optional<GradientGemm>& dgrad, const std::optional<GradientGemm>& wgrad,
                                bool wants_dbias) {
  const TensorView rows = as_matrix(ctx, dy);
  LinearGradients gradients;
  if (dgrad || wgrad) {
    std::optional<QuantizedView> dy_t;
    if (wgrad)
      dy_t = casts ? as_codes(casts->transposed.value(), recipe.gradient)
                   : scratch_operand(ctx, rows.transposed().shape, recipe.gradient);
    const QuantizedView dy_rows =
        casts ? as_codes(casts->rows, recipe.gradient) : cast_operand(ctx, rows, recipe.gradient, dy_t);
    if (dgrad)
      gradients.dx = gemm(ctx, dy_rows, as_codes(saved.weight_t.value(), recipe.weight), {}, dgrad->options,
                          dy.shape.without_last(1), dgrad->total);
    if (wgrad)
      gradients.dw = gemm(ctx, *dy_t, as_codes(saved.input_t.value(), recipe.input), {}, wgrad->options,
                          {rows.shape[1]}, wgrad->total);
  }
  if (wants_dbias)
    gradients.dbias = sum(ctx, rows, {.result = SumOp::kSum, .axes = Dims{0}, .method = SumOp::kPairwise}, {});
  return gradients;
}

}  // namespace mixprec::ops
