#include "ops/quantize.hpp"

#include <bit>

#include "ops/amax_history.hpp"
#include "ops/block_quantize.hpp"
#include "ops/cast.hpp"
#include "ops/groups.hpp"
#include "ops/memory.hpp"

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

// Raises unless each group can be quantised by itself in the transposed result, and as usual in the direct one.
TileBlocks restarting_blocks(const OpContext& ctx, const QuantizeOptions& options) {
  const QuantFormat* const format = options.format;
  if (format && format->has_tensor_scale)
    ctx.fail("offsets is given, but ", format->name,
             " has a scale for the whole tensor; quantize each group by itself");
  if (format && options.rounding == Rounding::kStochastic)
    ctx.fail("offsets is given, which takes stochastic rounding only for 'e4m3' and 'e5m2'; round to nearest");
  if (!options.block)
    ctx.fail(
        "offsets is given, but block is None; pass block=(1, 128), or leave offsets out, since grouped_matmul "
        "takes one scale with any groups");
  const std::optional<TileBlocks> blocks = tile_blocks_of(options.block);
  if (!blocks || blocks->kind != TileBlocks::kRows || (format && !blocks->side))
    ctx.fail("offsets is given, but block is ", *options.block, "; pass a block of one row and 16, 32, 64",
             format ? " or 128" : ", 128 or -1", " columns");
  return *blocks;
}

// One kernel makes both results.
void run_with_transpose(OpContext& ctx, const Source& source, TileBlocks blocks, const QuantizedView& direct,
                        const QuantizedView& second, const KGroups& groups) {
  const QuantizedView turned = second.transposed();  // The second result in the source's coordinates.
  const TensorView codes = ctx.stage(direct.codes), second_codes = ctx.stage(second.codes);
  const StagedScales scales(ctx, direct.scales, Tiling(source.view.shape, direct.block, false));
  const StagedScales turned_scales(ctx, turned.scales, Tiling(turned.codes.shape, turned.block, false));
  QuantizeWithTransposeOp op{source.op, second_codes.data, turned_scales.grid, blocks, groups};
  op.direct.codes = codes.elements();
  op.direct.grid = scales.grid;
  if (!blocks.side)
    op.direct.workspace =
        ctx.workspace(blocks.kind == TileBlocks::kTensor ? kQuantizeWorkspaceBytes : sizeof(float) * op.line_amaxes());
  ctx.launch(op);
  ctx.deliver(codes, direct.codes);
  ctx.deliver(scales.view, direct.scales);
  ctx.deliver(second_codes, second.codes);
  ctx.deliver(turned_scales.view, turned.scales);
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
  const std::optional<TileBlocks> blocks = tile_blocks_of(options.block);
  const Source source(ctx, x, options, blocks || ctx.on_gpu());
  if (!blocks || x.size() == 0) {
    run_quantize(ctx, source, direct);
    return run_quantize(ctx, source, second.transposed());
  }
  run_with_transpose(ctx, source, *blocks, direct, second, {});
}

std::array<QuantizedView, 2> quantize_groups(OpContext& ctx, const TensorView& x, const TensorView& offsets,
                                             const QuantizeOptions& options, const std::array<QuantizedOut, 2>& out,
                                             const Out& kept_offsets) {
  ctx.dtype_of("x", x);
  if (x.ndim() != 2) ctx.fail("x has shape ", x.shape, "; offsets cuts the rows of a matrix, so reshape x to two axes");
  const TileBlocks blocks = restarting_blocks(ctx, options);
  check_k_offsets(ctx, offsets, x.shape[0]);
  const Grouping grouping{offsets, x.transposed().shape, *options.block};
  QuantizeOptions stored = options;
  stored.block = grouping.stored_block();
  const std::array results{quantized_output(ctx, out[0], x.shape, options, "out[0]"),
                           quantized_output(ctx, out[1], grouping.padded_shape(), stored, "out[1]")};

  const TensorView ends = ctx.dense(offsets);
  const KGroups groups = padded_groups_of(ends, x.shape[0]);
  if (options.format || x.size() == 0) {
    const TensorView source = ctx.fetch(x);
    quantize_into(ctx, source, options, results[0]);
    const TensorView wide = WideTypes::contains(x.dtype()) ? source : convert(ctx, source, DType::kFp32);
    stored.rounding = options.format ? options.rounding : Rounding::kNearest;  // An empty x has drawn its noise.
    quantize_into(ctx, pad_groups(ctx, wide.transposed(), groups), stored, results[1]);
  } else {
    run_with_transpose(ctx, Source(ctx, x, options, true), blocks, results[0], results[1], groups);
  }
  if (kept_offsets) copy(ctx, offsets.device == kept_offsets->device ? offsets : ends, *kept_offsets);
  return results;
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
