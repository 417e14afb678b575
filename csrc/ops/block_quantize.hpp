// The block and integer formats. quantize.hpp sends them here once their arguments are checked.
#pragma once

#include "ops/quantize.hpp"

namespace mixprec::ops {

// The caller's `out`, checked, or else new arrays with contiguous codes and scales.
QuantizedView block_quantized_output(OpContext& ctx, const QuantizedOut& out, const Dims& shape,
                                     const QuantizeOptions& options, const std::string& name);

// `transposed` is null, or gets the result for x.mT.
void block_quantize_into(OpContext& ctx, const TensorView& x, const QuantizeOptions& options,
                         const QuantizedView& direct, const QuantizedView* transposed);

// `target` is dense, and on the device that computes.
void block_dequantize_into(OpContext& ctx, const QuantizedView& x, DType to, const TensorView& target);

}  // namespace mixprec::ops
