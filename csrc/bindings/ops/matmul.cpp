#include "ops/matmul/matmul.hpp"

#include "bindings/ops/options.hpp"

namespace mixprec::bindings {
namespace {

// The data, the scales or None, and the block.
using OperandArguments = std::tuple<py::object, py::object, ops::Block>;
ops::MatmulInput matmul_input(Call& call, const char* name, const char* scale_name, const OperandArguments& arguments) {
  const auto& [data, scale, block] = arguments;
  return {call.input(name, data), call.optional_input(scale_name, scale), block};
}

// `offsets` is None for a dense product. Those made from a list may go with arrays of any library.
py::object run_matmul(std::string_view function, const OperandArguments& a, const OperandArguments& b,
                      py::handle offsets, bool offsets_were_listed, py::handle bias, const MatmulArguments& arguments,
                      py::handle out, py::handle device) {
  const ParsedMatmulOptions parsed(arguments);
  const ops::MatmulOptions& options = parsed.options;
  Call call(function);
  const auto left = matmul_input(call, "a", "a.scale", a), right = matmul_input(call, "b", "b.scale", b);
  const auto biases = call.optional_input("bias", bias);
  const auto ends = offsets_were_listed ? call.view("offsets", offsets) : call.optional_input("offsets", offsets);
  call.choose_device(device);
  if (ends) return call.result(ops::grouped_matmul(call, left, right, *ends, biases, options, call.out(out)), out);
  return call.result(ops::matmul(call, left, right, biases, options, call.out(out)), out);
}

}  // namespace

void bind_matmul(py::module_& module) {
  py::enum_<cpu::Gpu>(module, "TensorCoreModel")
      .value("v100", cpu::Gpu::kV100)
      .value("a100", cpu::Gpu::kA100)
      .value("ada", cpu::Gpu::kAda)
      .value("h100", cpu::Gpu::kH100)
      .value("b200", cpu::Gpu::kB200);
  module.def("matmul", run_matmul);
}

}  // namespace mixprec::bindings
