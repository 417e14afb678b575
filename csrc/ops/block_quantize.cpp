#include "ops/block_quantize.hpp"

#include "ops/cast.hpp"
#include "ops/memory.hpp"
#include "ops/params/block_quantize.hpp"

namespace mixprec::ops {
namespace {

// The kernels' description of dense codes, or nothing if they cannot address the scales. With `joins_rows`, rows of
// whole blocks are taken as one long row, so that short rows cost a CPU nothing more.
std::optional<CodedStack> stack_of(const QuantizedView& x, bool joins_rows) {
  const Dims shape = x.shape();
  const BlockGrid grid = Tiling(shape, x.block).grid;
  const int per_byte = x.encoding.format->codes_per_byte();
  CodedStack stack{x.codes.data, x.codes.shape[-1], grid.batches,      grid.rows,
                   grid.columns, grid.block_rows,   grid.block_columns};
  if (joins_rows && stack.block_rows == 1 && stack.columns % stack.block_columns == 0 &&
      stack.columns % per_byte == 0 && x.scales.is_contiguous()) {
    stack.columns = shape.product(), stack.row_bytes = stack.columns / per_byte;
    stack.batches = stack.rows = 1;
  }
  const auto scales = x.scales.reshaped({stack.batches, stack.blocks_down(), stack.blocks_across()});
  if (!scales || !scales->is_aligned()) return std::nullopt;
  stack.scales = scales->data;
  stack.batch_stride = scales->strides[0];
  stack.row_stride = scales->strides[1];
  stack.column_stride = scales->strides[2];
  if (x.encoding.tensor_scale) stack.tensor_scale = x.encoding.tensor_scale->as<float>();
  return stack;
}

// A result as a kernel writes it.
struct StagedResult {
  StagedResult(OpContext& ctx, const QuantizedView& target, bool is_alone) : target(target), view(target) {
    view.codes = ctx.stage(target.codes);
    view.scales = ctx.stage(target.scales);
    if (auto& tensor_scale = view.encoding.tensor_scale) tensor_scale = ctx.stage(*tensor_scale);
    if (is_alone) {
      stack = stack_of(view, !ctx.on_gpu()).value();
    } else {
      stack = stack_of(view, false).value();
      // The transpose of a stack is taken matrix by matrix, so the rows of its matrices stay apart.
      if (const int64_t rows = view.codes.shape[-2]; stack.rows != rows) {
        stack.batches = stack.rows / rows, stack.rows = rows;
        stack.batch_stride = rows * stack.row_stride;
      }
    }
    if (!stack.blocks_fit_tiles()) stack.amaxes = ctx.scratch({stack.blocks()}, kInt32Item).as<int32_t>();
  }

  void deliver(OpContext& ctx) const {
    ctx.deliver(view.codes, target.codes);
    ctx.deliver(view.scales, target.scales);
    if (view.encoding.tensor_scale) ctx.deliver(*view.encoding.tensor_scale, *target.encoding.tensor_scale);
  }

  const QuantizedView& target;
  QuantizedView view;
  CodedStack stack;
};

// Blocks with no values get the scales of a single zero.
void quantize_nothing(OpContext& ctx, const QuantizeOptions& options, const QuantizedView& target) {
  QuantizedView one{ctx.scratch({1, 1}, *target.codes.item), ctx.scratch({1, 1}, *target.scales.item), target.block,
                    target.encoding};
  one.encoding.packing.is_odd = true;
  QuantizeOptions nearest = options;
  nearest.rounding = Rounding::kNearest;
  block_quantize_into(ctx, ctx.zeros({1, 1}, item_type(DType::kFp32)), nearest, one, nullptr);
  const TensorView scales = ctx.stage(target.scales);
  copy(ctx, one.scales.restrided(scales.shape, Dims::zeros(scales.ndim())), scales);
  ctx.deliver(scales, target.scales);
}

}  // namespace

QuantizedView block_quantized_output(OpContext& ctx, const QuantizedOut& out, const Dims& shape,
                                     const QuantizeOptions& options, const std::string& name) {
  const QuantFormat& format = *options.format;
  Dims bytes = shape;
  bytes[-1] = ceil_div(shape[-1], format.codes_per_byte());
  const Packing packing = format.codes_per_byte() > 1 ? Packing{-1, shape[-1] % 2 == 1} : Packing{};
  if (out) {
    check_unchanged(ctx, name, *out);
    if (out->encoding.packing.axis != packing.axis)
      ctx.fail(name, " is a transposed view of 4-bit codes; pass a Quantized whose pairs lie along its last axis");
    if (out->shape() != shape) ctx.fail(name, " has shape ", out->shape(), "; pass a Quantized of shape ", shape);
  }
  QuantizedView result{ctx.output(out ? Out(out->codes) : Out(), bytes, item_type(format.code), name + ".data"),
                       ctx.output(out ? Out(out->scales) : Out(), scale_shape_of(shape, options.block),
                                  item_type(format.scale), name + ".scale"),
                       options.block,
                       {&format, packing}};
  if (format.has_tensor_scale)
    result.encoding.tensor_scale =
        ctx.output(out ? out->encoding.tensor_scale : Out(), {}, DType::kFp32, name + ".tensor_scale");
  return result;
}

void block_quantize_into(OpContext& ctx, const TensorView& x, const QuantizeOptions& options,
                         const QuantizedView& direct, const QuantizedView* transposed) {
  const TensorView source = WideTypes::contains(x.dtype()) ? ctx.dense(x) : convert(ctx, x, DType::kFp32);
  BlockQuantizeOp op{.scheme = options.format->scheme,
                     .source = source.elements(),
                     .choice = {options.scale_rule, options.mx_rule},
                     .rounding = options.rounding,
                     .philox = ctx.random_bits(options.rounding)};
  if (x.size() == 0) {
    for (const QuantizedView* target : {&direct, transposed})
      if (target) quantize_nothing(ctx, options, *target);
    return;
  }
  const StagedResult first(ctx, direct, !transposed);
  std::optional<StagedResult> second;
  op.direct = first.stack;
  if (transposed) op.transposed = second.emplace(ctx, *transposed, false).stack;
  if (options.format->has_tensor_scale) {
    float* const largest = ctx.scratch({}, DType::kFp32).as<float>();
    ctx.launch(AmaxOp{op.source, x.size(), largest});
    op.tensor_amax = largest;
  }
  ctx.launch(op);
  first.deliver(ctx);
  if (second) second->deliver(ctx);
}

void block_dequantize_into(OpContext& ctx, const QuantizedView& x, DType to, const TensorView& target) {
  if (x.encoding.packing.axis == -2) {
    const TensorView as_stored = ctx.scratch(target.transposed().shape, *target.item);
    block_dequantize_into(ctx, x.transposed(), to, as_stored);
    return copy(ctx, as_stored.transposed(), target);
  }
  QuantizedView source{ctx.dense(x.codes), ctx.fetch(x.scales), x.block, x.encoding};
  if (auto& tensor_scale = source.encoding.tensor_scale) tensor_scale = ctx.dense(*tensor_scale);
  if (!stack_of(source, !ctx.on_gpu())) source.scales = ctx.pack(source.scales);
  ctx.launch(BlockDequantizeOp{x.encoding.format->scheme, stack_of(source, !ctx.on_gpu()).value(), {target.data, to}});
}

}  // namespace mixprec::ops
