// Elementwise rounding.
#pragma once

#include "ops/context.hpp"

namespace mixprec::ops {

TensorView cast(OpContext& ctx, const TensorView& x, DType to, RoundingRule rule, const Out& out);
TensorView round_to(OpContext& ctx, const TensorView& x, Format to, RoundingRule rule, const Out& out);
TensorView ulp(OpContext& ctx, const TensorView& x, Format format, const Out& out);

// For other operators: `source` rounded to nearest, in scratch or in a dense `target` on the device that computes.
TensorView convert(OpContext& ctx, const TensorView& source, DType to);
void convert_into(OpContext& ctx, const TensorView& source, DType to, const TensorView& target);

// Rounds to `format`, which ends at the largest value that `storage` holds too.
ValueRule value_rule(Format format, Format storage, RoundingRule rule);

// A plain conversion would obey the caller's flush-to-zero setting.
inline float to_float32(double value) {
  return bit_cast<float>(int32_t(encode<true>(value, format_of(DType::kFp32), {})));
}

}  // namespace mixprec::ops
