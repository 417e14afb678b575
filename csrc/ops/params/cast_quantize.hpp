// The arguments of the cast and quantise kernels, which are the same for both back ends. The operator layer (csrc/ops)
// has checked them: pointers are aligned to their element, and outputs overlap nothing.
#pragma once

#include "numerics/philox.hpp"
#include "numerics/rounding.hpp"
#include "numerics/scaling.hpp"
#include "ops/params/matmul.hpp"

namespace mixprec {

// Contiguous elements.
struct Elements {
  char* data;
  DType type;
};

struct CastOp {
  Elements source, target;
  int64_t count;
  RoundingRule rule;
  PhiloxState philox;
};

// The target has the source's type.
struct RoundOp {
  Elements source;
  char* target;
  int64_t count;
  ValueRule to;
  PhiloxState philox;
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

// A contiguous stack of matrices cut into scale blocks, and the place of each block's scale. A per-tensor scale is
// described as a single row that is a single block. Blocks are no larger than the matrix.
struct BlockGrid {
  int64_t batches, rows, columns;
  int64_t block_rows, block_columns;
  float* scales;
  int64_t batch_stride, row_stride, column_stride;  // The strides of `scales`, in floats.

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
  PhiloxState philox;
  // If a block is a whole row or column, the workspace has a word for each row and each column. For a per-tensor scale
  // it has kQuantizeWorkspaceBytes.
  char* workspace;
  AmaxHistory* history;  // The history for delayed scaling, which is per tensor, and otherwise null.
};

constexpr int kQuantizeWorkspaceBytes = 4096;

// The scale blocks that kernels can compute within tiles of 128 x 128: 1 x side, side x 1 or side x side.
struct TileBlocks {
  static constexpr int kTileSide = 128, kSmallestSide = 16;
  enum Kind : int { kRows, kColumns, kSquares, kTensor };

  Kind kind;
  int side;  // A power of two from kSmallestSide to kTileSide, or 0 for whole rows, whole columns or the tensor.
};

// The source is fp32, bf16 or fp16. Both grids are in the source's coordinates, with its real batches, rows and
// columns. For a per-tensor scale a block is a whole matrix, and the scales have strides of 0.
struct QuantizeWithTransposeOp {
  QuantizeOp direct;
  char* transposed_codes;
  BlockGrid transposed_grid;
  TileBlocks blocks;  // The blocks of the direct result.
  // If these are padded, they cut the rows of the one matrix, whose blocks are kRows. The transposed result is then in
  // their layout, and its grid has the padded rows. Where a block is a whole row, each of a group's tiles gets the
  // group's scales, and the workspace has a word for each column of each group.
  KGroups groups;

  MIXPREC_INLINE int64_t line_amaxes() const {
    const BlockGrid& grid = direct.grid;
    return grid.batches * (grid.rows + grid.columns) + (groups.is_padded ? groups.count * grid.columns : 0);
  }
};

struct CloseStepOp {
  AmaxHistory* history;
};

struct DequantizeOp {
  Elements codes, target;
  BlockGrid grid;
};

}  // namespace mixprec
