#include "ops/matmul/matmul.hpp"

#include "bindings/ops/grouped_quantized.hpp"
#include "bindings/ops/options.hpp"

namespace mixprec::bindings {
namespace {

ops::PromoteEvery promote_every_of(handle value) {
  const bool is_text = PyUnicode_Check(value.ptr());
  if (is_text && PyUnicode_CompareWithASCIIString(value.ptr(), "auto") == 0) return {};
  const std::string repr = py::repr(value);
  if (value.is_none()) return {ops::PromoteEvery::kNever, 0, repr};
  if (!is_integer(value)) return {is_text ? ops::PromoteEvery::kOtherText : ops::PromoteEvery::kOtherType, 0, repr};
  // A huge number is clamped, but keeps its remainder, which decides whether it is valid.
  constexpr int64_t kHuge = int64_t(1) << 62;
  int64_t products = saturated_integer(value);
  if (products > kHuge) products = kHuge + saturated_integer(value.attr("__mod__")(kScaleBlockK));
  return {ops::PromoteEvery::kInteger, products, repr};
}

ops::MatmulInput matmul_input(Call& call, const char* name, const char* scale_name, handle operand) {
  const std::optional<Quantized> parts = Quantized::from(operand);
  if (!parts && !is_grouped(operand)) return {call.input(name, operand)};
  if (!parts) {
    ops::MatmulInput input = matmul_input(call, name, scale_name, padded_of(call, name, operand));
    input.grouping = grouping_of(call, name, operand);
    return input;
  }
  const auto [codes, scales, block, encoding] = parts->view([&](std::string_view attribute, handle array) {
    if (attribute == "tensor_scale") return call.input(ops::concat(name, ".", attribute), array);
    return call.input(attribute == "data" ? name : scale_name, array);
  });
  return {codes, scales, block, encoding};
}

// `offsets` is None for a dense product.
py::object run_matmul(std::string_view function, handle a, handle b, handle offsets, handle out, handle out_dtype,
                      handle bias, handle accumulate, handle compute, handle promote_every, handle split_k,
                      handle emulate, handle device) {
  Call call(function);
  ops::MatmulOptions options = plain_matmul_options(function, emulate);
  options.out_dtype = product_type(call.argument("out_dtype", out_dtype));
  options.compute = compute_of(call.argument("compute", compute));
  options.autocast = call.autocast_type();
  options.accumulate = call.argument("accumulate", accumulate).flag();
  options.promote_every = promote_every_of(promote_every);
  options.split_k = call.integer("split_k", split_k.ptr(), 1, INT32_MAX);
  const auto left = matmul_input(call, "a", "a.scale", a), right = matmul_input(call, "b", "b.scale", b);
  const auto biases = call.optional_input("bias", bias);
  const bool is_dense = offsets.is_none() && function != "grouped_matmul";  // That one refuses None.
  const auto ends = is_dense ? std::nullopt : std::optional(call.integers("offsets", offsets));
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
