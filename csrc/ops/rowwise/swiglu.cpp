#include "ops/rowwise/swiglu.hpp"

#include "ops/params/swiglu.hpp"

namespace mixprec::ops {
namespace {

void check(const OpContext& ctx, const SwigluInputs& inputs) {
  ctx.dtype_of("gate", inputs.gate);
  ctx.dtype_of("up", inputs.up);
  ctx.check_shape("up", inputs.up, inputs.gate.shape, "like gate");
  if (!inputs.dy) return;
  ctx.dtype_of("dy", *inputs.dy);
  ctx.check_shape("dy", *inputs.dy, inputs.gate.shape, "like gate");
}

// The kernel's arguments, but for the results' memory.
SwigluOp swiglu_op(OpContext& ctx, const SwigluInputs& inputs) {
  const Elements gate = kernel_input(ctx, inputs.gate), up = kernel_input(ctx, inputs.up), absent{nullptr, gate.type};
  return {gate, up, inputs.dy ? kernel_input(ctx, *inputs.dy) : absent, {absent, absent}, inputs.gate.size()};
}

DType default_dtype(const SwigluInputs& inputs, int result) { return (result ? inputs.up : inputs.gate).dtype(); }

QuantizedView as_codes(QuantizedView bytes) {
  bytes.codes.item = &item_type(DType::kE4m3);
  return bytes;
}

}  // namespace

std::vector<TensorView> swiglu(OpContext& ctx, const SwigluInputs& inputs,
                               const std::array<OutputOptions, 2>& options) {
  check(ctx, inputs);
  std::vector<KernelOutput> outputs;
  for (int i = 0; i < inputs.result_count(); ++i)
    outputs.emplace_back(ctx, options[i], inputs.gate.shape, default_dtype(inputs, i));
  if (inputs.gate.size()) {
    SwigluOp op = swiglu_op(ctx, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) op.results[i] = outputs[i].elements();
    ctx.launch(op);
  }
  std::vector<TensorView> results;
  for (const KernelOutput& output : outputs) results.push_back(output.finish());
  return results;
}

std::vector<QuantizedView> quantize_swiglu(OpContext& ctx, const SwigluInputs& inputs, const ScaleRule& scale_rule) {
  check(ctx, inputs);
  const TensorView& gate = inputs.gate;
  ctx.check_min_axes("gate", gate, 1, "(..., features)");
  const Dims matrix{gate.shape.without_last(1).product(), gate.shape[-1]};
  const BlockShape block{1, TileBlocks::kTileSide};
  std::vector<QuantizedView> results;
  for (int i = 0; i < inputs.result_count(); ++i)
    for (const Dims& shape : {matrix, Dims{matrix[1], matrix[0]}})
      results.push_back(new_quantized(ctx, shape, kByteItem, block));

  // Three float32 tiles would not fit a CTA's registers, so only 16-bit inputs of one dtype take the fused kernel.
  const bool is_fused = gate.size() && is_half(gate.dtype()) && inputs.up.item == gate.item &&
                        (!inputs.dy || inputs.dy->item == gate.item);
  if (!is_fused) {
    const QuantizeOptions options{DType::kE4m3, block, scale_rule, Rounding::kNearest};
    const std::vector<TensorView> values = swiglu(ctx, inputs, {});
    for (size_t i = 0; i < values.size(); ++i)
      quantize_with_transpose_into(ctx, values[i].reshaped(matrix).value(), options, as_codes(results[2 * i]),
                                   as_codes(results[2 * i + 1]));
    return results;
  }

  QuantizeSwigluOp op{swiglu_op(ctx, inputs), {}};
  const auto grid_of = [&](const QuantizedView& result) {
    return Tiling(matrix, result.block, false).grid_of(result.scales).value();
  };
  for (int i = 0; i < inputs.result_count(); ++i) {
    const QuantizedView direct = as_codes(results[2 * i]), &second = results[2 * i + 1];
    op.quantizers[i] = {{op.swiglu.gate, direct.codes.elements(), grid_of(direct), scale_rule, Rounding::kNearest},
                        second.codes.data,
                        grid_of(second.transposed()),
                        {TileBlocks::kRows, TileBlocks::kTileSide}};
  }
  ctx.launch(op);
  return results;
}

}  // namespace mixprec::ops
