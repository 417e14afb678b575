// Each operation, sent to the back end that `where` names.
#include "bindings/descriptors.hpp"
#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"

namespace mixprec::bindings {
namespace {

#ifdef MIXPREC_WITH_CUDA
#define MIXPREC_RUN(name, where, op) run(cpu::name, cuda::name, where, op)

template <class Op>
void run(void (*on_cpu)(const Op&), void (*on_gpu)(const Op&, cuda::Stream), Where where, const Op& op) {
  if (where.first < 0) return on_cpu(op);
  const cuda::DeviceGuard guard(where.first);
  on_gpu(op, unpack(where));
}
#else
// Python turns GPU arrays away before they get here.
#define MIXPREC_RUN(name, where, op) (void(where), cpu::name(op))
#endif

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

void ulp(Where where, ElementsTuple source, uintptr_t target, int64_t count, int exponent_bits, int mantissa_bits) {
  const UlpOp op{unpack(source), pointer(target), count, {exponent_bits, mantissa_bits}};
  MIXPREC_RUN(ulp, where, op);
}

void amax(Where where, ElementsTuple source, int64_t count, uintptr_t result) {
  const AmaxOp op{unpack(source), count, pointer<float>(result)};
  MIXPREC_RUN(amax, where, op);
}

void quantize(Where where, ElementsTuple source, ElementsTuple codes, GridTuple grid, double amax_floor,
              bool power_of_two, int rounding, NoiseTuple noise, uintptr_t workspace) {
  // A plain conversion would obey the caller's flush-to-zero setting.
  const float floor = bit_cast<float>(int32_t(encode<true>(amax_floor, format_of(Type::kFp32), {})));
  const ScaleRule rule{format_of(Type(codes.second)).max(), floor, power_of_two};
  const QuantizeOp op{unpack(source),     unpack(codes), unpack(grid),      rule,
                      Rounding(rounding), unpack(noise), pointer(workspace)};
  MIXPREC_RUN(quantize, where, op);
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
  module.attr("QUANTIZE_WORKSPACE_BYTES") = cuda::kQuantizeWorkspaceBytes;
  module.def("copy", copy, WithoutGil());
  module.def("cast", cast, WithoutGil());
  module.def("ulp", ulp, WithoutGil());
  module.def("amax", amax, WithoutGil());
  module.def("quantize", quantize, WithoutGil());
  module.def("dequantize", dequantize, WithoutGil());
  module.def("emulate_matmul", emulate_matmul, WithoutGil());
}

}  // namespace mixprec::bindings
