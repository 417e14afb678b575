#include "ops/quantize.hpp"

#include <bit>

#include "ops/amax_history.hpp"
#include "ops/block_quantize.hpp"
#include "ops/cast.hpp"

namespace mixprec::ops {
namespace {

QuantizedView quantized_output(OpContext& ctx, const QuantizedOut& out, const Dims& shape,
                               const QuantizeOptions& options, const std::string& name) {
  if (options.format) return block_quantized_output(ctx, out, shape, options, name);
  if (!out) return new_quantized(ctx, shape, item_type(options.dtype), options.block);
  return {ctx.output(out->codes, shape, options.dtype, name + ".data"),
          ctx.output(out->scales, scale_shape_of(shape, options.block), DType::kFp32, name + ".scale"), options.block};
}

// The input as the kernels take it, and all of their arguments but the outputs.
struct Source {
  Source(OpContext& ctx, const TensorView& x, const QuantizeOptions& options, bool needs_wide_type) {
    op.history =
        options.history ? history_of(ctx, options.history, options.history_length, options.steps_ago) : nullptr;
    view = needs_wide_type && !WideTypes::contains(x.dtype()) ? convert(ctx, x, DType::kFp32) : ctx.dense(x);
    op.source = view.elements();
    op.scale_rule = options.scale_rule;
    op.rounding = options.rounding;
    op.philox = ctx.random_bits(options.rounding);
  }

  TensorView view;
  QuantizeOp op{};
};

// Scales that a kernel can write, and its description of them.
struct StagedScales {
  StagedScales(OpContext& ctx, const TensorView& target, const Tiling& tiling) {
    const std::optional<BlockGrid> direct = tiling.grid_of(target);
    view = ctx.stage(target, direct.has_value());
    grid = view.owner == target.owner ? *direct : *tiling.grid_of(view);
  }

  TensorView view;
  BlockGrid grid;
};

char* workspace_for(OpContext& ctx, const BlockGrid& grid, bool is_one_block) {
  return ctx.workspace(is_one_block ? kQuantizeWorkspaceBytes
                                    : sizeof(float) * grid.batches * (grid.rows + grid.columns));
}

void run_quantize(OpContext& ctx, const Source& source, const QuantizedView& target) {
  const auto& [codes, scales, block, encoding] = target;
  if (source.view.size() == 0) {
    if (scales.size() == 0) return;
    // A block with no elements gets the scale of a block of zeros.
    Source zeros = source;
    zeros.view = ctx.dense(ctx.zeros(scales.shape + Dims{1}, *source.view.item));
    zeros.op.source = zeros.view.elements();
    const TensorView column = scales.restrided(zeros.view.shape, scales.strides + Dims{0});
    return run_quantize(ctx, zeros, {ctx.scratch(column.shape, *codes.item), column, BlockShape{1, 1}});
  }
  const TensorView staged_codes = ctx.stage(codes);
  const StagedScales staged_scales(ctx, scales, Tiling(source.view.shape, block));
  QuantizeOp op = source.op;
  op.codes = staged_codes.elements();
  op.grid = staged_scales.grid;
  const bool is_one_block = scales.size() == 1;
  const bool has_whole_columns = op.grid.block_rows == op.grid.rows && op.grid.block_columns == 1;
  if (ctx.on_gpu() && (is_one_block || has_whole_columns)) op.workspace = workspace_for(ctx, op.grid, is_one_block);
  ctx.launch(op);
  ctx.deliver(staged_codes, codes);
  ctx.deliver(staged_scales.view, scales);
}

// Set for the blocks for which one kernel makes both orientations.
std::optional<TileBlocks> tile_blocks_of(Block block) {
  if (!block) return TileBlocks{TileBlocks::kTensor, 0};
  const auto [rows, columns] = *block;
  const int64_t side = rows == 1 ? columns : rows;
  const bool is_line = rows == 1 || columns == 1;
  const bool fits_tile =
      side >= TileBlocks::kSmallestSide && side <= TileBlocks::kTileSide && std::has_single_bit(uint64_t(side));
  if (is_line && (fits_tile || side == BlockShape::kWholeAxis))
    return TileBlocks{rows == 1 ? TileBlocks::kRows : TileBlocks::kColumns, fits_tile ? int(side) : 0};
  if (rows == columns && fits_tile) return TileBlocks{TileBlocks::kSquares, int(side)};
  return std::nullopt;
}

}  // namespace

TensorView amax(OpContext& ctx, const TensorView& x, const Out& out) {
  ctx.dtype_of("x", x);
  const TensorView target = ctx.output(out, {}, DType::kFp32);
  const TensorView source = ctx.dense(x.in_any_order()), staged = ctx.stage(target);
  ctx.launch(AmaxOp{source.elements(), x.size(), staged.as<float>()});
  ctx.deliver(staged, target);
  return target;
}

QuantizedView quantize(OpContext& ctx, const TensorView& x, const QuantizeOptions& options, const QuantizedOut& out) {
  ctx.dtype_of("x", x);
  check_block(ctx, options.block, "x", x.shape);
  QuantizedView result = quantized_output(ctx, out, x.shape, options, "out");
  quantize_into(ctx, x, options, result);
  return result;
}

QuantizedView new_quantized(OpContext& ctx, const Dims& shape, const ItemType& codes, Block block) {
  const Tiling tiling(shape, block);
  return {ctx.output({}, shape, codes),
          block ? ctx.strided_output(tiling.scale_shape, tiling.scale_strides, item_type(DType::kFp32),
                                     tiling.scale_count * sizeof(float))
                : ctx.output({}, {}, DType::kFp32),
          block};
}

void quantize_into(OpContext& ctx, const TensorView& x, const QuantizeOptions& options, const QuantizedView& target) {
  if (options.format) return block_quantize_into(ctx, x, options, target, nullptr);
  run_quantize(ctx, Source(ctx, x, options, ctx.on_gpu()), target);
}

std::array<QuantizedView, 2> quantize_with_transpose(OpContext& ctx, const TensorView& x,
                                                     const QuantizeOptions& options,
                                                     const std::array<QuantizedOut, 2>& out) {
  ctx.dtype_of("x", x);
  check_block(ctx, options.block, "x", x.shape);
  if (x.ndim() < 2) ctx.fail("x has shape ", x.shape, "; reshape it to two axes or more");
  std::array results{quantized_output(ctx, out[0], x.shape, options, "out[0]"),
                     quantized_output(ctx, out[1], x.transposed().shape, options, "out[1]")};
  quantize_with_transpose_into(ctx, x, options, results[0], results[1]);
  return results;
}

void quantize_with_transpose_into(OpContext& ctx, const TensorView& x, const QuantizeOptions& options,
                                  const QuantizedView& direct, const QuantizedView& second) {
  if (options.format) return block_quantize_into(ctx, x, options, direct, &second);
  const QuantizedView turned = second.transposed();  // The second result in x's coordinates.
  const std::optional<TileBlocks> blocks = tile_blocks_of(options.block);
  const Source source(ctx, x, options, blocks || ctx.on_gpu());
  if (!blocks || x.size() == 0) {
    run_quantize(ctx, source, direct);
    return run_quantize(ctx, source, turned);
  }
  const TensorView codes = ctx.stage(direct.codes), second_codes = ctx.stage(second.codes);
  const StagedScales scales(ctx, direct.scales, Tiling(x.shape, direct.block, false));
  const StagedScales turned_scales(ctx, turned.scales, Tiling(x.shape, turned.block, false));
  QuantizeWithTransposeOp op{source.op, second_codes.data, turned_scales.grid, *blocks};
  op.direct.codes = codes.elements();
  op.direct.grid = scales.grid;
  if (!blocks->side) op.direct.workspace = workspace_for(ctx, scales.grid, blocks->kind == TileBlocks::kTensor);
  ctx.launch(op);
  ctx.deliver(codes, direct.codes);
  ctx.deliver(scales.view, direct.scales);
  ctx.deliver(second_codes, second.codes);
  ctx.deliver(turned_scales.view, turned.scales);
}

TensorView dequantize(OpContext& ctx, const QuantizedView& x, DType to, const Out& out) {
  check_unchanged(ctx, "self", x);
  const TensorView target = ctx.output(out, x.shape(), to), staged = ctx.stage(target);
  dequantize_into(ctx, x, to, staged);
  ctx.deliver(staged, target);
  return target;
}

void dequantize_into(OpContext& ctx, const QuantizedView& x, DType to, const TensorView& target) {
  if (x.codes.size() == 0) return;
  const OpContext::ScratchScope scope(ctx);
  if (x.encoding.format) return block_dequantize_into(ctx, x, to, target);
  const TensorView codes = ctx.dense(x.codes), scales = ctx.fetch(x.scales);
  const Tiling tiling(codes.shape, x.block);
  std::optional<BlockGrid> grid = tiling.grid_of(scales);
  if (!grid) grid = tiling.grid_of(ctx.pack(scales));
  ctx.launch(DequantizeOp{codes.elements(), {target.data, to}, *grid});
}

}  // namespace mixprec::ops
