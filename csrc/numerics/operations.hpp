// The arguments of each operation, the same for both back ends. The Python layer has checked them:
// pointers are aligned to their element, and outputs overlap nothing.
#pragma once

#include "numerics/philox.hpp"
#include "numerics/product.hpp"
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

}  // namespace mixprec
