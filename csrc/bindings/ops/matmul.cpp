#include "ops/matmul/matmul.hpp"

#include "bindings/call.hpp"

namespace mixprec::bindings {
namespace {

// The data, the scales or None, and the block.
using OperandArguments = std::tuple<py::object, py::object, ops::Block>;
// out_dtype, compute and autocast's type; accumulate; promote_every; split_k; the model with `emulate` itself; the
// module that calls BLAS.
using MatmulArguments = std::tuple<std::optional<DType>, std::optional<DType>, std::optional<DType>, bool, py::object,
                                   int64_t, std::optional<std::pair<cpu::Gpu, py::object>>, py::object>;

class NumPyBlas final : public ops::Blas {
 public:
  explicit NumPyBlas(py::handle module) : module_(module) {}

  void multiply(const ops::TensorView& a, const ops::TensorView& b, const ops::TensorView* bias,
                const ops::TensorView& result, int64_t k_per_split) override {
    static const py::handle name = PyUnicode_InternFromString("multiply");
    called(module_.attr(name), as_numpy(a), as_numpy(b), bias ? as_numpy(*bias) : py::none(), as_numpy(result),
           py::int_(k_per_split));
  }

  void add(const ops::TensorView& result, const ops::TensorView& term) override {
    called(module_.attr("add"), as_numpy(result), as_numpy(term));
  }

 private:
  const py::handle module_;
};

ops::MatmulInput matmul_input(Call& call, const char* name, const char* scale_name, const OperandArguments& arguments) {
  const auto& [data, scale, block] = arguments;
  return {call.input(name, data), call.optional_input(scale_name, scale), block};
}

ops::PromoteEvery promote_every_of(py::handle value) {
  const bool is_text = PyUnicode_Check(value.ptr());
  if (is_text && PyUnicode_CompareWithASCIIString(value.ptr(), "auto") == 0) return {};
  const std::string repr = py::repr(value);
  if (value.is_none()) return {ops::PromoteEvery::kNever, 0, repr};
  if (!is_integer(value)) return {is_text ? ops::PromoteEvery::kOtherText : ops::PromoteEvery::kOtherType, 0, repr};
  return {ops::PromoteEvery::kInteger, std::min(saturated_integer(value), int64_t(1) << 62), repr};
}

// `offsets` is None for a dense product. Those made from a list may go with arrays of any library.
py::object run_matmul(std::string_view function, const OperandArguments& a, const OperandArguments& b,
                      py::handle offsets, bool offsets_were_listed, py::handle bias, const MatmulArguments& arguments,
                      py::handle out, py::handle device) {
  const auto& [out_dtype, compute, autocast, accumulate, promote_every, split_k, emulate, blas_module] = arguments;
  NumPyBlas blas(blas_module);
  ops::MatmulOptions options{out_dtype, compute, autocast, accumulate, promote_every_of(promote_every),
                             split_k,   {},      &blas};
  if (emulate) options.emulate = {emulate->first, py::repr(emulate->second)};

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
