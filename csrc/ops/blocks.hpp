// How a scale block cuts an array, and where the scales go.
#pragma once

#include "numerics/quant_format.hpp"
#include "ops/context.hpp"

namespace mixprec::ops {

// TMA and cuBLAS want each row or column of scales to start on 16 bytes.
constexpr int kScalePitchMultiple = kVectorBytes / sizeof(float);

// Its sides over the last two axes.
struct BlockShape {
  static constexpr int64_t kWholeAxis = -1;
  int64_t rows, columns;

  friend void append(std::string& text, BlockShape block) { append(text, Dims{block.rows, block.columns}); }
};

// Empty where the tensor has one scale.
using Block = std::optional<BlockShape>;

inline Block transposed(Block block) { return block ? Block({block->columns, block->rows}) : block; }

// How many of the last axes have values that share a scale with their neighbours.
inline int spanned_axes(Block block) { return !block ? 0 : block->rows == 1 ? 1 : 2; }

// Raises if `name` has too few axes for the block.
void check_block(const OpContext& ctx, Block block, std::string_view name, const Dims& shape);

Dims scale_shape_of(const Dims& shape, Block block);

// An array as the quantising kernels see it: a stack of matrices, with a stack of scales.
struct Tiling {
  // With `merges_rows`, a stack is seen as one matrix, or one row, where the block allows that.
  Tiling(const Dims& shape, Block block, bool merges_rows = true);

  // The kernels' description, or nothing if they cannot address these scales.
  std::optional<BlockGrid> grid_of(const TensorView& scales) const;

  BlockGrid grid{};  // Without the scales.
  Dims scale_shape;
  Dims scale_strides;       // Those that the GEMM loads fastest.
  int64_t scale_count = 1;  // With the padding.

 private:
  Dims stacked_scales_{1, 1, 1};  // Matrices, blocks down and blocks across.
};

// Where 4-bit codes lie two to a byte. An array of them counts bytes, so its shape is not that of the values.
struct Packing {
  int axis = 0;         // -1 or -2, or 0 where each code has a byte.
  bool is_odd = false;  // Whether the last byte along that axis holds one value, and a zero above it.

  Packing transposed() const { return {axis ? -3 - axis : 0, is_odd}; }
  int64_t values_along(int from_end, int64_t bytes) const { return from_end == axis ? 2 * bytes - is_odd : bytes; }
  Dims values_in(Dims bytes) const {
    if (axis) bytes[axis] = values_along(axis, bytes[axis]);
    return bytes;
  }
};

// How codes and scales are read. It is empty for fp8 with float32 scales, whose dtypes say it all.
struct Encoding {
  const QuantFormat* format = nullptr;
  Packing packing;
  std::optional<TensorView> tensor_scale;

  Encoding transposed() const { return {format, packing.transposed(), tensor_scale}; }
};

// The dtypes of the arrays that hold codes and scales.
const ItemType& item_type(CodeType type);
const ItemType& item_type(ScaleType type);

// Raises unless the format has this block. A transposed view has its blocks transposed.
void check_block(const OpContext& ctx, const QuantFormat& format, BlockShape block, bool may_be_transposed);

// Codes with a scale for each block.
struct QuantizedView {
  TensorView codes, scales;
  Block block;
  Encoding encoding;

  Dims shape() const { return encoding.packing.values_in(codes.shape); }
  QuantizedView transposed() const {
    return {codes.transposed(), block ? scales.transposed() : scales, ops::transposed(block), encoding.transposed()};
  }

  // These are for a view with blocks, and `axis` is -1 or -2. A slice starts and ends on the edges of blocks.
  bool is_block_edge(int axis, int64_t index) const;
  QuantizedView sliced(int axis, int64_t begin, int64_t end) const;
};

void check_codes(const OpContext& ctx, const QuantFormat& format, const TensorView& codes);

// For the arrays that a user makes a Quantized from. A single scale may have any shape.
void check_parts(OpContext& ctx, const QuantizedView& quantized);

// Arrays can be resized in place, so a Quantized is checked at each use.
void check_unchanged(const OpContext& ctx, std::string_view name, const QuantizedView& quantized);

}  // namespace mixprec::ops
