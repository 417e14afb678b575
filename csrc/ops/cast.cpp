#include "ops/cast.hpp"

#include <cmath>

namespace mixprec::ops {

TensorView cast(OpContext& ctx, const TensorView& x, DType to, RoundingRule rule, const Out& out) {
  ctx.dtype_of("x", x);
  const TensorView target = ctx.output(out, x.shape, to);
  const TensorView source = ctx.dense(x), staged = ctx.stage(target);
  const PhiloxState philox = ctx.random_bits(rule.rounding);
  if (x.size()) ctx.launch(CastOp{source.elements(), {staged.data, to}, x.size(), rule, philox});
  ctx.deliver(staged, target);
  return target;
}

TensorView round_to(OpContext& ctx, const TensorView& x, ValueFormat to, RoundingRule rule, const Out& out) {
  const DType dtype = ctx.dtype_of("x", x);
  const TensorView target = ctx.output(out, x.shape, dtype);
  const TensorView source = ctx.dense(x), staged = ctx.stage(target);
  const PhiloxState philox = ctx.random_bits(rule.rounding);
  if (x.size())
    ctx.launch(RoundOp{source.elements(), staged.data, x.size(), value_rule(to, format_of(dtype), rule), philox});
  ctx.deliver(staged, target);
  return target;
}

TensorView ulp(OpContext& ctx, const TensorView& x, Format format, const Out& out) {
  const TensorView target =
      ctx.output(out, x.shape, ctx.dtype_of("x", x) == DType::kFp64 ? DType::kFp64 : DType::kFp32);
  const TensorView source = ctx.dense(x), staged = ctx.stage(target);
  if (x.size())
    ctx.launch(UlpOp{source.elements(), staged.data, x.size(), {format.exponent_bits, format.mantissa_bits}});
  ctx.deliver(staged, target);
  return target;
}

TensorView convert(OpContext& ctx, const TensorView& source, DType to) {
  TensorView target = ctx.scratch(source.shape, to);
  convert_into(ctx, source, to, target);
  return target;
}

void convert_into(OpContext& ctx, const TensorView& source, DType to, const TensorView& target) {
  if (source.size() == 0) return;
  const OpContext::ScratchScope scope(ctx);
  ctx.launch(CastOp{ctx.dense(source).elements(), {target.data, to}, source.size(), {}, {}});
}

ValueRule value_rule(ValueFormat format, ValueFormat storage, RoundingRule rule) {
  const double limit = std::min(format.max(), storage.max());
  const double last_place = std::ldexp(1.0, std::ilogb(limit) - std::min(format.mantissa_bits, storage.mantissa_bits));
  return {format, limit - std::fmod(limit, last_place), rule};
}

}  // namespace mixprec::ops
