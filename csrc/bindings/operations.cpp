// Copies, casts, quantisation and the emulated product.
#include "bindings/run.hpp"

namespace mixprec::bindings {
namespace {

void copy(Where where, Address source, const std::vector<int64_t>& source_strides, Address target,
          const std::vector<int64_t>& target_strides, const std::vector<int64_t>& shape, int64_t item_bytes) {
  std::vector<CopyAxis> axes;
  for (size_t i = 0; i < shape.size(); ++i) axes.push_back({shape[i], source_strides[i], target_strides[i]});
  MIXPREC_RUN(copy, where, plan_copy(pointer(source), pointer(target), item_bytes, axes));
}

// A copy into the caller's memory, which an interrupt must not leave half written.
void deliver(Where where, Address source, const std::vector<int64_t>& source_strides, Address target,
             const std::vector<int64_t>& target_strides, const std::vector<int64_t>& shape, int64_t item_bytes) {
  const cpu::InterruptScope uninterrupted(nullptr);
  copy(where, source, source_strides, target, target_strides, shape, item_bytes);
}

void cast(Where where, ElementsTuple source, ElementsTuple target, int64_t count, int rounding, bool saturate,
          NoiseTuple noise) {
  const CastOp op{unpack(source), unpack(target), count, {Rounding(rounding), saturate}, unpack(noise)};
  MIXPREC_RUN(cast, where, op);
}

void round_to(Where where, ElementsTuple source, Address target, int64_t count, ValueRuleTuple to, NoiseTuple noise) {
  const RoundOp op{unpack(source), pointer(target), count, unpack(to), unpack(noise)};
  MIXPREC_RUN(round_to, where, op);
}

void ulp(Where where, ElementsTuple source, Address target, int64_t count, int exponent_bits, int mantissa_bits) {
  const UlpOp op{unpack(source), pointer(target), count, {exponent_bits, mantissa_bits}};
  MIXPREC_RUN(ulp, where, op);
}

void amax(Where where, ElementsTuple source, int64_t count, Address result) {
  const AmaxOp op{unpack(source), count, pointer<float>(result)};
  MIXPREC_RUN(amax, where, op);
}

void quantize(Where where, const QuantizeTuple& op) { MIXPREC_RUN(quantize, where, unpack(op)); }

void quantize_with_transpose(Where where, const QuantizeTuple& direct, Address codes, GridTuple grid,
                             std::pair<int, int> blocks) {
  const QuantizeWithTransposeOp op{
      unpack(direct), pointer(codes), unpack(grid), {TileBlocks::Kind(blocks.first), blocks.second}};
  MIXPREC_RUN(quantize_with_transpose, where, op);
}

void close_step(Where where, Address history) {
  MIXPREC_RUN(close_step, where, CloseStepOp{pointer<AmaxHistory>(history)});
}

void dequantize(Where where, ElementsTuple codes, ElementsTuple target, GridTuple grid) {
  const DequantizeOp op{unpack(codes), unpack(target), unpack(grid)};
  MIXPREC_RUN(dequantize, where, op);
}

void emulate_matmul(const ProductTuple& product, int gpu, Address start) {
  const MatmulOp op = unpack(product);
  cpu::matmul(op, cpu::tensor_core_of(cpu::Gpu(gpu), op.a.values.type), pointer<float>(start));
}

}  // namespace

void bind_operations(py::module_& module) {
  module.attr("QUANTIZE_WORKSPACE_BYTES") = kQuantizeWorkspaceBytes;
  def_launch(module, "copy", copy);
  def_launch(module, "deliver", deliver);
  def_launch(module, "cast", cast);
  def_launch(module, "round_to", round_to);
  def_launch(module, "ulp", ulp);
  def_launch(module, "amax", amax);
  def_launch(module, "quantize", quantize);
  def_launch(module, "quantize_with_transpose", quantize_with_transpose);
  def_launch(module, "close_step", close_step);
  def_launch(module, "dequantize", dequantize);
  module.def("emulate_matmul", emulate_matmul, WithoutGil());
}

}  // namespace mixprec::bindings
