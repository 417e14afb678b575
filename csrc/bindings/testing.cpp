#include "bindings/testing.hpp"

#include "cpu/cpu.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/memory.hpp"

namespace mixprec::bindings {
namespace {

Matrices matrices_from(const std::optional<MatricesTuple>& matrices) {
  if (!matrices) return {};
  const auto [data, dtype, first, second, third, row_stride, column_stride] = *matrices;
  return {pointer(data), dtype, {first, second, third}, row_stride, column_stride};
}

// `start` is the address of the float32 C that the hardware's first instruction adds to.
void emulate_matmul(const ProductTuple& product, cpu::Gpu gpu, Address start) {
  const MatmulOp op = unpack(product);
  cpu::matmul(op, cpu::tensor_core_of(gpu, op.a.values.type), pointer<float>(start));
}

}  // namespace

MatmulOp unpack(const ProductTuple& product) {
  const auto& [arrays, rows_per_scale, shape, sums, groups] = product;
  const auto [first, second, third, m, n, k] = shape;
  const auto [accumulation, promote_every, k_per_split] = sums;
  const auto [ends, end_bytes, count] = groups;
  return {.a = {matrices_from(arrays[0]), matrices_from(arrays[1]), rows_per_scale.first},
          .b = {matrices_from(arrays[2]), matrices_from(arrays[3]), rows_per_scale.second},
          .out = matrices_from(arrays[4]),
          .bias = matrices_from(arrays[5]),
          .c = matrices_from(arrays[6]),
          .batch = {first, second, third},
          .m = m,
          .n = n,
          .k = k,
          .accumulation = accumulation,
          .promote_every = promote_every,
          .groups = {pointer(ends), end_bytes, count},
          .k_per_split = k_per_split,
          .partials = matrices_from(arrays[7])};
}

void bind_testing(py::module_& module) {
  py::enum_<Accumulation>(module, "Accumulation")
      .value("chained", Accumulation::kChained)
      .value("promoted", Accumulation::kPromoted)
      .value("block_scaled", Accumulation::kBlockScaled);
  module.def("launch_counts", [] { return py::dict(py::cast(ops::launch_counts())); });
  module.def("host_copy_count", ops::host_copy_count);
  module.def("k_per_split", ops::k_per_split);
  module.def("emulate_matmul", emulate_matmul, WithoutGil());
  module.def("force_blas_work", ops::force_blas_work);
  module.def("force_capability", ops::force_capability);
  module.def("exchange_interrupt_interval", cpu::exchange_interrupt_interval);
}

}  // namespace mixprec::bindings
