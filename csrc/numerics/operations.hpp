// The arguments of each operation, the same for both back ends. The Python layer has checked them:
// pointers are aligned to their element, and outputs overlap nothing.
#pragma once

#include "numerics/accumulation.hpp"
#include "numerics/philox.hpp"
#include "numerics/rounding.hpp"
#include "numerics/scaling.hpp"

namespace mixprec {

// Contiguous elements.
struct Elements {
  char* data;
  Type type;
};

struct CastOp {
  Elements source, target;
  int64_t count;
  RoundingRule rule;
  Noise noise;
};

// The target is float64 for a float64 source, else float32.
struct UlpOp {
  Elements source;
  char* target;
  int64_t count;
  Format format;
};

struct AmaxOp {
  Elements source;
  int64_t count;
  float* result;
};

// A contiguous stack of matrices cut into blocks, and where each block's scale lives. One scale
// for the tensor is a single row that is a single block. Blocks are no larger than the matrix.
struct BlockGrid {
  int64_t batches, rows, columns;
  int64_t block_rows, block_columns;
  float* scales;
  int64_t batch_stride, row_stride, column_stride;  // Of the scales, in floats.

  MIXPREC_INLINE int64_t count() const { return batches * rows * columns; }
  MIXPREC_INLINE int64_t blocks_down() const { return ceil_div(rows, block_rows); }
  MIXPREC_INLINE int64_t blocks_across() const { return ceil_div(columns, block_columns); }
  MIXPREC_INLINE bool is_one_block() const { return batches == 1 && block_rows >= rows && block_columns >= columns; }
  MIXPREC_INLINE int64_t position(int64_t batch, int64_t row, int64_t column) const {
    return (batch * rows + row) * columns + column;
  }
  MIXPREC_INLINE float& scale(int64_t batch, int64_t down, int64_t across) const {
    return scales[batch * batch_stride + down * row_stride + across * column_stride];
  }
};

struct QuantizeOp {
  Elements source, codes;
  BlockGrid grid;
  ScaleRule scale_rule;
  Rounding rounding;
  Noise noise;
  char* workspace;  // On a GPU, for a grid of one block: cuda::kQuantizeWorkspaceBytes.
};

struct DequantizeOp {
  Elements codes, target;
  BlockGrid grid;
};

// One side of D = A * B^T: rows that are contiguous along K.
struct Operand {
  const char* data;
  Type type;
  int64_t row_stride_bytes;
  const float* scales;  // Null for none.
  int64_t rows_per_scale;
  int64_t scale_row_stride, scale_k_stride;  // In floats; 0 along an axis where the scale is constant.

  MIXPREC_INLINE const float* scale_address(int64_t row, int64_t k_block) const {
    return scales + row / rows_per_scale * scale_row_stride + k_block * scale_k_stride;
  }
};

// m, n and k are positive.
struct MatmulOp {
  Operand a, b;
  char* out;
  Type out_type;
  int64_t out_row_stride_bytes, out_column_stride_bytes;
  int64_t m, n, k;
  Accumulation accumulation;
  int64_t promote_every;  // Products per partial sum, unless chained.
};

}  // namespace mixprec
