// Measuring, scaling and casting to a quantised format, and back.
#pragma once

#include <array>

#include "numerics/quantize.hpp"
#include "ops/blocks.hpp"

namespace mixprec::ops {

struct QuantizeOptions {
  DType dtype;
  Block block;
  ScaleRule scale_rule;
  Rounding rounding;
  Handle history = nullptr;  // For delayed scaling, the DeviceState that holds an AmaxHistory.
  int steps_ago = 0;         // Above 0, the cast takes the scale of a closed step, and records no amax.
  int history_length = 0;
  const QuantFormat* format = nullptr;  // For a block or integer format, which has a block and ignores `dtype`.
  MxRule mx_rule = MxRule::kUp;
};

using QuantizedOut = std::optional<QuantizedView>;

TensorView amax(OpContext& ctx, const TensorView& x, const Out& out);
QuantizedView quantize(OpContext& ctx, const TensorView& x, const QuantizeOptions& options, const QuantizedOut& out);
std::array<QuantizedView, 2> quantize_with_transpose(OpContext& ctx, const TensorView& x,
                                                     const QuantizeOptions& options,
                                                     const std::array<QuantizedOut, 2>& out);
// `offsets` cuts the rows of the matrix x into groups. The second result is in their padded layout, and its blocks
// restart at each group. If there is a `kept_offsets`, it gets a copy of the offsets.
std::array<QuantizedView, 2> quantize_groups(OpContext& ctx, const TensorView& x, const TensorView& offsets,
                                             const QuantizeOptions& options, const std::array<QuantizedOut, 2>& out,
                                             const Out& kept_offsets);
TensorView dequantize(OpContext& ctx, const QuantizedView& x, DType to, const Out& out);

// The rest are for other operators, and check nothing.

// New arrays, with the scales laid out as the GEMM loads them fastest.
QuantizedView new_quantized(OpContext& ctx, const Dims& shape, const ItemType& codes, Block block);
void quantize_into(OpContext& ctx, const TensorView& x, const QuantizeOptions& options, const QuantizedView& target);
void quantize_with_transpose_into(OpContext& ctx, const TensorView& x, const QuantizeOptions& options,
                                  const QuantizedView& direct, const QuantizedView& second);
// `target` is dense, and on the device that computes.
void dequantize_into(OpContext& ctx, const QuantizedView& x, DType to, const TensorView& target);

}  // namespace mixprec::ops
