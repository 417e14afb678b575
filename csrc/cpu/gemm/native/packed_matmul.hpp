// The arguments of the CPU's products from packed weights: out = A * B^T + bias + C, for A [m, k] and B [n, k].
#pragma once

#include "numerics/quant_format.hpp"

namespace mixprec::cpu {

// Along a run of codes, scales may change only at multiples of this, unless the format fixes its block.
constexpr int kPackedStep = 32;
constexpr int kMostBandRows = 256, kMostCrosswiseRows = 32;

// Up to kMostBandRows rows of A, and all that they meet. A group or a matrix of a batch is one or more bands.
struct Band {
  int64_t rows;
  const char *a, *codes, *scales;  // The rows after the last group have null codes, and sums of zero.
  const char *bias, *c;            // Either may be null.
  char* out;
};

// Every row is contiguous but those of the scales. Strides are in bytes, and nothing needs to be aligned.
struct PackedMatmulOp {
  const Band* bands;
  int64_t band_count, n, k;
  DType a_type, bias_type, out_type;  // C has the type of `out`.
  int64_t a_stride, code_stride, c_stride, out_stride;

  const QuantFormat* format;  // Null if B is plain, and then of `b_type`: bf16 or fp16.
  DType b_type;
  int64_t block_rows, block_k;  // The rows of B and the elements of K under one scale.
  int64_t scale_row_stride, scale_k_stride;
  float tensor_scale;

  // Whether the codes run along N instead, so that `code_stride` steps along K. Bands then have at most
  // kMostCrosswiseRows rows.
  bool is_crosswise;
  bool may_round_b;  // Whether A is bf16, and B's values may be rounded to that.
};

// Sums in float32, in an order that depends on the instruction set. It returns false, with `out` spoilt, if a weight
// may have overflowed: such weights are narrowed by a rule that only `dequantize` applies.
bool packed_matmul(const PackedMatmulOp& op);

}  // namespace mixprec::cpu
