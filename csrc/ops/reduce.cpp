#include "ops/reduce.hpp"

#include <cmath>
#include <limits>

#include "ops/cast.hpp"

namespace mixprec::ops {
namespace {

// Both lists are in ascending order.
struct Axes {
  Dims summed, kept;
};

Axes checked_axes(const OpContext& ctx, const SumOptions& options, int count) {
  Axes axes;
  for (int axis = 0; axis < count; ++axis) {
    const auto names_axis = [&](int64_t named) { return named == axis || named == axis - count; };
    (!options.axes || std::ranges::any_of(*options.axes, names_axis) ? axes.summed : axes.kept).push_back(axis);
  }
  if (options.axes && axes.summed.size() < options.axes->size())
    ctx.fail("axis is ", ctx.repr(options.axis_argument), ", but x has ", count, " axes; name each at most once");
  return axes;
}

Dims lengths_of(const TensorView& x, const Dims& axes) {
  Dims lengths;
  for (const int64_t axis : axes) lengths.push_back(x.shape[axis]);
  return lengths;
}

Dims result_shape(const TensorView& x, const Axes& axes, const SumOptions& options) {
  if (options.result == SumOp::kRunning) return options.axes ? x.shape : Dims{x.size()};
  if (!options.keepdims) return lengths_of(x, axes.kept);
  Dims shape = x.shape;
  for (const int64_t axis : axes.summed) shape[axis] = 1;
  return shape;
}

bool is_float64(Format accumulator) { return accumulator.mantissa_bits == kFloat64Accumulator.mantissa_bits; }

ValueRule accumulator_rule(const OpContext& ctx, DType source, const SumOptions& options) {
  const ValueFormat format =
      options.accumulator.value_or(source == DType::kFp64 ? kFloat64Accumulator : format_of(DType::kFp32));
  const RoundingRule rule{options.rounding, false};
  if (is_float64(format)) {
    if (options.rounding != Rounding::kNearest)
      ctx.fail("a float64 accumulator rounds only to nearest; pass accumulator='fp32'");
    return {format, std::numeric_limits<double>::max(), rule};
  }
  // Squares need twice the exponent range, so a norm's accumulator gets float64's in place of float32's.
  if (options.result == SumOp::kNorm && format.exponent_bits == format_of(DType::kFp32).exponent_bits)
    return {{kFloat64Accumulator.exponent_bits, format.mantissa_bits},
            std::ldexp(2 - std::ldexp(1.0, -format.mantissa_bits), Ieee<double>::kBias),
            rule};
  return value_rule(format, format, rule);
}

// An order of x's axes in which it has the kernel's shape, [outer, length, inner].
struct Arrangement {
  Dims order;
  int64_t outer, length, inner;
};

// It prefers an order in which x is contiguous, and so needs no copy. Otherwise the summed axes go last.
Arrangement arrange(const TensorView& x, const Axes& axes) {
  // With fewer columns than this, kernels that sum across rows would leave most of their lanes idle.
  constexpr int kMinColumns = 16;
  for (int inner_axes = axes.kept.size();; --inner_axes) {
    const Dims outer = axes.kept.without_last(inner_axes), inner = axes.kept.without_first(outer.size());
    const Arrangement tried{outer + axes.summed + inner, lengths_of(x, outer).product(),
                            lengths_of(x, axes.summed).product(), lengths_of(x, inner).product()};
    if (inner.empty() || (tried.inner >= kMinColumns && x.permuted(tried.order).is_contiguous())) return tried;
  }
}

// Only the pairwise float32 kernels read bf16 and fp16, and no kernel reads fp8.
TensorView sum_input(OpContext& ctx, const TensorView& x, bool reads_halves) {
  if (is_fp8(x.dtype()) || (is_half(x.dtype()) && !reads_halves))
    return convert(ctx, x, reads_halves ? DType::kBf16 : DType::kFp32);
  return ctx.dense(x);
}

}  // namespace

TensorView sum(OpContext& ctx, const TensorView& x, const SumOptions& options, const Out& out) {
  const DType dtype = ctx.dtype_of("x", x);
  const Axes axes = checked_axes(ctx, options, x.ndim());
  const ValueRule accumulator = accumulator_rule(ctx, dtype, options);
  const DType result_dtype = dtype == DType::kFp64 || is_float64(accumulator.format) ? DType::kFp64 : DType::kFp32;
  const TensorView result = ctx.output(out, result_shape(x, axes, options), result_dtype);

  constexpr Format kFloat32 = format_of(DType::kFp32);
  const bool in_float32 = result_dtype == DType::kFp32 && options.rounding == Rounding::kNearest &&
                          accumulator.format.exponent_bits >= kFloat32.exponent_bits &&
                          accumulator.format.mantissa_bits == kFloat32.mantissa_bits;
  const auto [order, outer, length, inner] = arrange(x, axes);
  const TensorView target = options.result == SumOp::kRunning && options.axes ? result.permuted(order) : result;
  const TensorView source = sum_input(ctx, x.permuted(order), in_float32 && options.method == SumOp::kPairwise);
  const TensorView staged = ctx.stage(target);
  const PhiloxState philox = ctx.random_bits(options.rounding);
  if (target.size())
    ctx.launch(SumOp{source.elements(), staged.elements(), outer, length, inner, options.method, options.result,
                     accumulator, in_float32, philox, ctx.workspace(sum_workspace_bytes(outer, length, inner))});
  ctx.deliver(staged, target);
  return result;
}

}  // namespace mixprec::ops
