// Rows of a Quantized by number, as an embedding looks them up.
#pragma once

#include "ops/blocks.hpp"

namespace mixprec::ops {

// x[rows], in new arrays. Where the first axis is a matrix's rows, each of them gets scales of its own. `rows` may be
// on the host whatever the device, and is checked there. On a GPU, a number out of range gives a row of NaN.
QuantizedView gather_rows(OpContext& ctx, const QuantizedView& x, const TensorView& rows);

}  // namespace mixprec::ops
