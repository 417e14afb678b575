// The arguments of the SwiGLU kernels, which are the same for both back ends. The operator layer has checked them.
// Arrays are contiguous float32, bf16 or fp16, and not empty. On a GPU they start on 16-byte boundaries.
#pragma once

#include "ops/params/cast_quantize.hpp"

namespace mixprec {

// In the forward pass `dy` and the second result are null, and have the gate's dtype.
struct SwigluOp {
  Elements gate, up, dy;
  Elements results[2];  // The output, or else the gradients of gate and up.
  int64_t count;

  MIXPREC_INLINE bool is_backward() const { return dy.data; }

  // Whether every array has the same 16-bit dtype, for which a coarser sigmoid serves.
  MIXPREC_INLINE bool is_coarse() const {
    const DType type = gate.type;
    return is_half(type) && up.type == type && dy.type == type && results[0].type == type && results[1].type == type;
  }
};

// Quantises each result of `swiglu` and its transpose, without storing the results. They are one matrix each, and are
// coarse. The quantisers round to nearest in blocks of 1 x 128, and name the gate as their source.
struct QuantizeSwigluOp {
  SwigluOp swiglu;
  QuantizeWithTransposeOp quantizers[2];
};

}  // namespace mixprec
