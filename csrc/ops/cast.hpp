// Elementwise rounding.
#pragma once

#include "ops/context.hpp"

namespace mixprec::ops {

// A format that values are rounded to. Without NaN it has no infinity either, and all ones is its largest value.
struct ValueFormat : Format {
  constexpr ValueFormat(Format format = {}, bool has_nan = true) : Format(format), has_nan(has_nan) {}

  float max() const {
    return has_nan ? Format::max() : bit_cast<float>(bit_cast<int32_t>(Format::max()) + (1 << (23 - mantissa_bits)));
  }

  bool has_nan;
};

TensorView cast(OpContext& ctx, const TensorView& x, DType to, RoundingRule rule, const Out& out);
TensorView round_to(OpContext& ctx, const TensorView& x, ValueFormat to, RoundingRule rule, const Out& out);
TensorView ulp(OpContext& ctx, const TensorView& x, Format format, const Out& out);

// For other operators: `source` rounded to nearest, in scratch or in a dense `target` on the device that computes.
TensorView convert(OpContext& ctx, const TensorView& source, DType to);
void convert_into(OpContext& ctx, const TensorView& source, DType to, const TensorView& target);

// Rounds to `format`, which ends at the largest value that `storage` holds too.
ValueRule value_rule(ValueFormat format, ValueFormat storage, RoundingRule rule);

// A plain conversion would obey the caller's flush-to-zero setting.
inline float to_float32(double value) {
  return bit_cast<float>(int32_t(encode<true>(value, format_of(DType::kFp32), {})));
}

}  // namespace mixprec::ops
