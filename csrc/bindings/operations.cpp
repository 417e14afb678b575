// Copies, casts, quantisation and the emulated product.
#include "bindings/run.hpp"

namespace mixprec::bindings {
namespace {

void copy(Where where, uintptr_t source, const std::vector<int64_t>& source_strides, uintptr_t target,
          const std::vector<int64_t>& target_strides, const std::vector<int64_t>& shape, int64_t item_bytes) {
  std::vector<CopyAxis> axes;
  for (size_t i = 0; i < shape.size(); ++i) axes.push_back({shape[i], source_strides[i], target_strides[i]});
  MIXPREC_RUN(copy, where, plan_copy(pointer(source), pointer(target), item_bytes, axes));
}

void cast(Where where, ElementsTuple source, ElementsTuple target, int64_t count, int rounding, bool saturate,
          NoiseTuple noise) {
  const CastOp op{unpack(source), unpack(target), count, {Rounding(rounding), saturate}, unpack(noise)};
  MIXPREC_RUN(cast, where, op);
}

void round_to(Where where, ElementsTuple source, uintptr_t target, int64_t count, ValueRuleTuple to, NoiseTuple noise) {
  const RoundOp op{unpack(source), pointer(target), count, unpack(to), unpack(noise)};
  MIXPREC_RUN(round_to, where, op);
}

void ulp(Where where, ElementsTuple source, uintptr_t target, int64_t count, int exponent_bits, int mantissa_bits) {
  const UlpOp op{unpack(source), pointer(target), count, {exponent_bits, mantissa_bits}};
  MIXPREC_RUN(ulp, where, op);
}

void amax(Where where, ElementsTuple source, int64_t count, uintptr_t result) {
  const AmaxOp op{unpack(source), count, pointer<float>(result)};
  MIXPREC_RUN(amax, where, op);
}

void quantize(Where where, const QuantizeTuple& op) { MIXPREC_RUN(quantize, where, unpack(op)); }

void quantize_with_transpose(Where where, const QuantizeTuple& direct, uintptr_t codes, GridTuple grid,
                             std::pair<int, int> blocks) {
  const TransposingOp op{unpack(direct), pointer(codes), unpack(grid), {TileBlocks::Kind(blocks.first), blocks.second}};
  MIXPREC_RUN(quantize_with_transpose, where, op);
}

void close_step(Where where, uintptr_t history) {
  MIXPREC_RUN(close_step, where, CloseStepOp{pointer<AmaxHistory>(history)});
}

void dequantize(Where where, ElementsTuple codes, ElementsTuple target, GridTuple grid) {
  const DequantizeOp op{unpack(codes), unpack(target), unpack(grid)};
  MIXPREC_RUN(dequantize, where, op);
}

void emulate_matmul(const ProductTuple& product, int gpu, uintptr_t start) {
  const MatmulOp op = unpack(product);
  cpu::matmul(op, cpu::tensor_core_of(cpu::Gpu(gpu), op.a.values.type), pointer<float>(start));
}

}  // namespace

void bind_operations(py::module_& module) {
  module.attr("QUANTIZE_WORKSPACE_BYTES") = kQuantizeWorkspaceBytes;
  module.def("copy", copy, WithoutGil());
  module.def("cast", cast, WithoutGil());
  module.def("round_to", round_to, WithoutGil());
  module.def("ulp", ulp, WithoutGil());
  module.def("amax", amax, WithoutGil());
  module.def("quantize", quantize, WithoutGil());
  module.def("quantize_with_transpose", quantize_with_transpose, WithoutGil());
  module.def("close_step", close_step, WithoutGil());
  module.def("dequantize", dequantize, WithoutGil());
  module.def("emulate_matmul", emulate_matmul, WithoutGil());
}

}  // namespace mixprec::bindings
