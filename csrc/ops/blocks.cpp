#include "ops/blocks.hpp"

namespace mixprec::ops {
namespace {

constexpr int64_t kScaleBytes = sizeof(float);

bool holds_fp8(const TensorView& view) { return view.item->dtype && is_fp8(view.dtype()); }

bool holds_codes(const QuantizedView& x) {
  return x.encoding.format ? *x.codes.item == item_type(x.encoding.format->code) : holds_fp8(x.codes);
}

bool has_axes_for(Block block, const Dims& shape) { return shape.size() >= spanned_axes(block); }

int64_t clamped_side(int64_t side, int64_t length) {
  return side == BlockShape::kWholeAxis ? length : std::min(side, length);
}

int64_t blocks_along(int64_t side, int64_t length) {
  return side == BlockShape::kWholeAxis ? 1 : length ? (length - 1) / side + 1 : 0;
}

}  // namespace

void check_block(const OpContext& ctx, Block block, std::string_view name, const Dims& shape) {
  if (!has_axes_for(block, shape))
    ctx.fail("block ", *block, " covers two axes but ", name, " has shape ", shape, "; reshape ", name,
             " to a matrix, or pass block=None");
}

const ItemType& item_type(CodeType type) {
  static const ItemType& int8 = item_type("int8", 1);
  return is_fp8(type) ? item_type(fp8_dtype(type)) : type == CodeType::kInt8 ? int8 : kByteItem;
}

const ItemType& item_type(ScaleType type) {
  static const ItemType& e8m0 = item_type("float8_e8m0fnu", 1);
  return type == ScaleType::kE8m0 ? e8m0 : item_type(type == ScaleType::kE4m3 ? DType::kE4m3 : DType::kFp32);
}

void check_block(const OpContext& ctx, const QuantFormat& format, BlockShape block, bool may_be_transposed) {
  const auto [rows, columns] = block;
  if (format.scale == ScaleType::kFp32) {
    if (columns != BlockShape::kWholeAxis && columns % format.codes_per_byte())
      ctx.fail("block is ", block, ", but two ", format.name, " codes share a byte; pass an even width, or -1");
    return;
  }
  const int64_t side = format.block_columns;
  const bool takes_squares = format.has_tensor_scale;
  if (columns == side && (rows == 1 || (takes_squares && rows == side))) return;
  if (may_be_transposed && format.codes_per_byte() == 1 && rows == side && columns == 1) return;
  ctx.fail("block is ", block, ", which ", format.name, " does not have; pass None or ", BlockShape{1, side},
           takes_squares ? concat(" or ", BlockShape{side, side}) : "");
}

Dims scale_shape_of(const Dims& shape, Block block) {
  if (!block) return {};
  Dims scales = shape;
  scales[-1] = blocks_along(block->columns, shape[-1]);
  if (shape.size() > 1) scales[-2] = blocks_along(block->rows, shape[-2]);
  return scales;
}

Tiling::Tiling(const Dims& shape, Block block, bool merges_rows) : scale_shape(scale_shape_of(shape, block)) {
  if (!block && merges_rows) {
    grid = {1, 1, shape.product(), 1, shape.product()};
    return;
  }
  const Dims batch = shape.without_last(2);
  const bool is_vector = shape.size() < 2;
  const int64_t batches = batch.product(), rows = is_vector ? 1 : shape[-2], columns = shape[-1];
  if (!block) {
    grid = {batches, rows, columns, rows, columns};
    return;
  }
  const int64_t down = is_vector ? 1 : scale_shape[-2], across = scale_shape[-1];
  grid = {batches, rows, columns, clamped_side(block->rows, rows), clamped_side(block->columns, columns)};
  stacked_scales_ = {batches, down, across};
  if (block->rows != 1) {
    const Dims padded = batch + Dims{down, round_up(across, kScalePitchMultiple)};
    scale_strides = contiguous_strides(padded, kScaleBytes);
    scale_count = padded.product();
    return;
  }
  // The scales of all the stack's rows lie column by column.
  const int64_t pitch = is_vector ? 1 : round_up(batches * rows, kScalePitchMultiple);
  scale_strides = contiguous_strides(scale_shape.without_last(1), kScaleBytes) + Dims{pitch * kScaleBytes};
  scale_count = pitch * across;
  grid.block_rows = 1;
  if (merges_rows) {
    grid.batches = 1, grid.rows = batches * rows;
    stacked_scales_ = {1, grid.rows, across};
  }
}

std::optional<BlockGrid> Tiling::grid_of(const TensorView& scales) const {
  const auto stacked = scale_shape.empty() ? scales.restrided({1, 1, 1}, {0, 0, 0}) : scales.reshaped(stacked_scales_);
  if (!stacked || !stacked->is_aligned()) return std::nullopt;
  BlockGrid result = grid;
  result.scales = stacked->as<float>();
  result.batch_stride = stacked->strides[0] / kScaleBytes;
  result.row_stride = stacked->strides[1] / kScaleBytes;
  result.column_stride = stacked->strides[2] / kScaleBytes;
  return result;
}

bool QuantizedView::is_block_edge(int axis, int64_t index) const {
  const int64_t side = axis == -1 ? block->columns : block->rows;
  return index == 0 || index == shape()[axis] || (side != BlockShape::kWholeAxis && index % side == 0);
}

QuantizedView QuantizedView::sliced(int axis, int64_t begin, int64_t end) const {
  const int64_t side = axis == -1 ? block->columns : block->rows, per_byte = encoding.packing.axis == axis ? 2 : 1;
  QuantizedView slice = *this;
  slice.codes = codes.sliced(axis, ceil_div(begin, per_byte), ceil_div(end, per_byte));
  if (per_byte == 2) slice.encoding.packing.is_odd = end > begin && end % 2;
  if (side != BlockShape::kWholeAxis)
    slice.scales = scales.sliced(axis, blocks_along(side, begin), blocks_along(side, end));
  return slice;
}

void check_codes(const OpContext& ctx, const QuantFormat& format, const TensorView& codes) {
  if (*codes.item != item_type(format.code))
    ctx.fail<TypeError>("data has dtype ", *codes.item, "; pass ", format.name, " codes as ", item_type(format.code));
}

void check_parts(OpContext& ctx, const QuantizedView& quantized) {
  const auto& [codes, scales, block, encoding] = quantized;
  if (!holds_codes(quantized))
    ctx.fail<TypeError>("data has dtype ", *codes.item,
                        "; pass float8_e4m3fn or float8_e5m2 codes (view raw bytes as that dtype), name their scheme, "
                        "or call quantize");
  check_block(ctx, block, "data", codes.shape);
  if (const Dims shape = scale_shape_of(quantized.shape(), block); block ? scales.shape != shape : scales.size() != 1)
    ctx.fail("scale has shape ", scales.shape, " but data of shape ", quantized.shape(),
             " with block=", block ? concat(*block) : "None", " needs ", shape,
             "; pass the block that the scales were made for");
  ctx.add_input("data", codes);
  ctx.add_input("scale", scales);
  if (const auto& tensor_scale = encoding.tensor_scale) {
    if (tensor_scale->size() != 1) ctx.fail("tensor_scale has shape ", tensor_scale->shape, "; pass one number");
    ctx.add_input("tensor_scale", *tensor_scale);
  }
}

void check_unchanged(const OpContext& ctx, std::string_view name, const QuantizedView& quantized) {
  const auto& [codes, scales, block, encoding] = quantized;
  const auto& [format, packing, tensor_scale] = encoding;
  const bool tensor_scale_fits = tensor_scale ? tensor_scale->item->dtype == DType::kFp32 && tensor_scale->ndim() == 0
                                              : !format || !format->has_tensor_scale;
  if (!holds_codes(quantized) || *scales.item != item_type(format ? format->scale : ScaleType::kFp32) ||
      !has_axes_for(block, codes.shape) || !tensor_scale_fits || (packing.is_odd && codes.shape[packing.axis] == 0) ||
      scales.shape != scale_shape_of(quantized.shape(), block))
    ctx.fail(name, "'s data or scale was changed in shape or dtype; make a new Quantized");
}

}  // namespace mixprec::ops
