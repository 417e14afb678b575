#include "ops/blocks.hpp"

namespace mixprec::ops {
namespace {

constexpr int64_t kScaleBytes = sizeof(float);

bool holds_fp8(const TensorView& view) { return view.item->dtype && is_fp8(view.dtype()); }

bool has_axes_for(Block block, const Dims& shape) { return !block || shape.size() >= (block->rows == 1 ? 1 : 2); }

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

void check_parts(OpContext& ctx, const QuantizedView& quantized) {
  const auto& [codes, scales, block] = quantized;
  if (!holds_fp8(codes))
    ctx.fail<TypeError>("data has dtype ", *codes.item,
                        "; pass float8_e4m3fn or float8_e5m2 codes (view raw bytes as that dtype), or call quantize");
  check_block(ctx, block, "data", codes.shape);
  if (const Dims shape = scale_shape_of(codes.shape, block); block ? scales.shape != shape : scales.size() != 1)
    ctx.fail("scale has shape ", scales.shape, " but data of shape ", codes.shape,
             " with block=", block ? concat(*block) : "None", " needs ", shape,
             "; pass the block that the scales were made for");
  ctx.add_input("data", codes);
  ctx.add_input("scale", scales);
}

void check_unchanged(const OpContext& ctx, std::string_view name, const QuantizedView& quantized) {
  const auto& [codes, scales, block] = quantized;
  if (!holds_fp8(codes) || scales.item->dtype != DType::kFp32 || !has_axes_for(block, codes.shape) ||
      scales.shape != scale_shape_of(codes.shape, block))
    ctx.fail(name, "'s data or scale was changed in shape or dtype; make a new Quantized");
}

}  // namespace mixprec::ops
