// The arguments of the kernels for the block and integer formats, which are the same for both back ends.
#pragma once

#include "numerics/quantize.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec {

// Plain fp8 has kernels of its own, and the schemes from this one on share these.
constexpr Scheme kFirstBlockScheme = Scheme::kMxfp8;

// A contiguous stack of matrices of codes, with its scales. Lengths count values, and none is zero. Blocks are no
// larger than the matrix.
struct CodedStack {
  static constexpr int kTileSide = 128, kNarrowestBlock = 16;

  char* codes;
  int64_t row_bytes;
  int64_t batches, rows, columns;
  int64_t block_rows, block_columns;
  char* scales;
  int64_t batch_stride, row_stride, column_stride;  // The strides of `scales`, in bytes.
  float* tensor_scale;
  int32_t* amaxes;  // For quantising, unless blocks_fit_tiles(): workspace with a word for each block, in C order.

  MIXPREC_INLINE int64_t blocks_down() const { return ceil_div(rows, block_rows); }
  MIXPREC_INLINE int64_t blocks_across() const { return ceil_div(columns, block_columns); }
  MIXPREC_INLINE int64_t blocks() const { return batches * blocks_down() * blocks_across(); }
  MIXPREC_INLINE char* row_codes(int64_t batch, int64_t row) const { return codes + (batch * rows + row) * row_bytes; }
  MIXPREC_INLINE char* scale(int64_t batch, int64_t down, int64_t across) const {
    return scales + batch * batch_stride + down * row_stride + across * column_stride;
  }

  // Whether each block lies within one tile of this size.
  MIXPREC_INLINE bool blocks_nest_in(int64_t tile_rows, int64_t tile_columns) const {
    return (rows <= tile_rows || tile_rows % block_rows == 0) &&
           (columns <= tile_columns || tile_columns % block_columns == 0);
  }
  // Whether each run of kNarrowestBlock values of a row has one scale.
  MIXPREC_INLINE bool has_wide_blocks() const {
    return block_columns == columns || block_columns % kNarrowestBlock == 0;
  }
  MIXPREC_INLINE bool blocks_fit_tiles() const { return has_wide_blocks() && blocks_nest_in(kTileSide, kTileSide); }
};

// The source is fp32, bf16 or fp16, and has the shape of `direct`.
struct BlockQuantizeOp {
  Scheme scheme;
  Elements source;
  CodedStack direct;
  CodedStack transposed;  // In its own coordinates. Its codes are null if it is not wanted.
  ScaleChoice choice;
  const float* tensor_amax;  // If the scheme has a tensor scale.
  Rounding rounding;
  PhiloxState philox;
};

struct BlockDequantizeOp {
  Scheme scheme;
  CodedStack source;
  Elements target;
};

}  // namespace mixprec
