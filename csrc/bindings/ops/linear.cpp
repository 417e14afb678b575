#include "ops/linear.hpp"

#include "bindings/dlpack.hpp"
#include "bindings/ops/options.hpp"

namespace mixprec::bindings {
namespace {

// The options that a layer's passes share. Python makes one for each recipe and `emulate`, and keeps it.
struct LinearOptions {
  using Storage = std::pair<DType, ops::Block>;

  LinearOptions(const Storage& input, const Storage& weight, const Storage& gradient, py::handle emulate,
                py::handle library, const py::capsule& exchange_table)
      : recipe{quantized_as(input), quantized_as(weight), quantized_as(gradient)},
        gemm(plain_matmul_options("Linear", emulate)),
        reader(library, exchange_table) {}

  // Python has seen that the tensors are plain, and autograd does not record inside a Function. For a tensor that the
  // reader leaves, the adapter gives the view or the error.
  ops::TensorView input(Call& call, std::string_view name, py::handle tensor) const {
    std::optional<View> view = reader.view_of(tensor);
    return view ? call.input(name, std::move(*view)) : call.input(name, tensor);
  }

  static ops::QuantizeOptions quantized_as(const Storage& storage) {
    return {storage.first, storage.second, scale_rule(storage.first), Rounding::kNearest};
  }

  ops::MatmulOptions gemm_to(DType dtype) const {
    ops::MatmulOptions options = gemm;
    options.out_dtype = dtype;
    return options;
  }

  const ops::LinearRecipe recipe;
  const ops::MatmulOptions gemm;
  const ExchangeReader reader;
};

// Returns y, and then the codes and scales for wgrad and for dgrad, where those are needed.
py::list forward(const LinearOptions& options, py::handle x, py::handle weight, py::handle bias, DType dtype,
                 bool needs_dx, bool needs_dw) {
  Call call("Linear");
  const auto input = options.input(call, "input", x), matrix = options.input(call, "weight", weight);
  if (input.ndim() < 1 || matrix.ndim() != 2) call.fail("weight has shape ", matrix.shape, "; give the layer a matrix");
  const auto addend = bias.is_none() ? std::nullopt : std::optional(options.input(call, "bias", bias));
  ops::LinearSaved saved;
  py::list results;
  results.append(call.result(ops::linear_forward(call, input, matrix, addend, options.recipe, options.gemm_to(dtype),
                                                 needs_dx, needs_dw, saved)));
  for (const auto* operand : {&saved.input_t, &saved.weight_t})
    if (*operand) results.append(call.result((*operand)->codes)), results.append(call.result((*operand)->scales));
  return results;
}

// `saved` is what `forward` gave after y. A gradient's dtype is None if it is not wanted.
py::tuple backward(const LinearOptions& options, py::handle dy, const py::tuple& saved, std::optional<DType> dx_dtype,
                   std::optional<DType> dw_dtype, bool wants_dbias) {
  Call call("Linear");
  const auto gradient = options.input(call, "the gradient", dy);
  const auto saved_at = [&](size_t first, ops::Block block) -> ops::QuantizedView {
    const ops::QuantizedView operand{options.input(call, "saved codes", saved[first]),
                                     options.input(call, "saved scales", saved[first + 1]), block};
    if (*operand.codes.item != ops::kByteItem || operand.codes.ndim() != 2)
      call.fail(
          "a saved-tensor hook changed the dtype or shape of the saved fp8 codes; have it give them back as they were");
    return operand;
  };
  ops::LinearSaved operands;
  std::optional<ops::MatmulOptions> dgrad, wgrad;
  if (dw_dtype) operands.input_t = saved_at(0, options.recipe.input.block), wgrad = options.gemm_to(*dw_dtype);
  if (dx_dtype)
    operands.weight_t = saved_at(saved.size() - 2, options.recipe.weight.block), dgrad = options.gemm_to(*dx_dtype);
  const auto [dx, dw, dbias] = ops::linear_backward(call, gradient, operands, options.recipe, dgrad ? &*dgrad : nullptr,
                                                    wgrad ? &*wgrad : nullptr, wants_dbias);
  const auto array = [&](const std::optional<ops::TensorView>& view) { return view ? call.result(*view) : py::none(); };
  return py::make_tuple(array(dx), array(dw), array(dbias));
}

}  // namespace

void bind_linear(py::module_& module) {
  using Storage = const LinearOptions::Storage&;
  py::class_<LinearOptions>(module, "LinearOptions")
      .def(py::init<Storage, Storage, Storage, py::handle, py::handle, const py::capsule&>());
  module.def("linear_forward", forward);
  module.def("linear_backward", backward);
}

}  // namespace mixprec::bindings
