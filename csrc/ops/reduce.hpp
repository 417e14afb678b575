// sum, mean, norm and cumsum.
#pragma once

#include "numerics/summation.hpp"
#include "ops/cast.hpp"

namespace mixprec::ops {

// No Format that fits in float32 describes this accumulator.
constexpr Format kFloat64Accumulator{11, 52};

struct SumOptions {
  SumOp::Result result;
  std::optional<Dims> axes;  // Without them, every axis is summed.
  Handle axis_argument;      // For messages.
  bool keepdims;
  std::optional<ValueFormat> accumulator;  // By default float32, or float64 for float64 input.
  SumOp::Method method;
  Rounding rounding;
};

TensorView sum(OpContext& ctx, const TensorView& x, const SumOptions& options, const Out& out);

}  // namespace mixprec::ops
