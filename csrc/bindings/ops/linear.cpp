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

  // The operand whose codes and scales are `tensors[first]` and the next.
  ops::QuantizedView operand(Call& call, const py::sequence& tensors, size_t first, ops::Block block) const {
    const ops::QuantizedView found{input(call, "saved codes", py::object(tensors[first])),
                                   input(call, "saved scales", py::object(tensors[first + 1])), block};
    if (*found.codes.item != ops::kByteItem || found.codes.ndim() != 2)
      call.fail(
          "a saved-tensor hook changed the dtype or shape of the saved fp8 codes; have it give them back as they were");
    return found;
  }

  std::optional<ops::LinearCasts> casts(Call& call, py::handle tensors_or_none, ops::Block block,
                                        bool transposed) const {
    if (tensors_or_none.is_none()) return std::nullopt;
    const auto tensors = py::reinterpret_borrow<py::sequence>(tensors_or_none);
    return ops::LinearCasts{operand(call, tensors, 0, block),
                            transposed ? std::optional(operand(call, tensors, 2, block)) : std::nullopt};
  }

  // `target` is the gradient's dtype, a tensor to add it to, or None if it is not wanted.
  std::optional<ops::GradientGemm> gradient_gemm(Call& call, py::handle target) const {
    if (target.is_none()) return std::nullopt;
    if (py::isinstance<DType>(target)) return ops::GradientGemm{gemm_to(target.cast<DType>())};
    ops::GradientGemm adding{gemm, call.out(target)};
    adding.options.accumulate = true;
    return adding;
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

void append_operand(py::list& arrays, Call& call, const std::optional<ops::QuantizedView>& operand) {
  if (operand) arrays.append(call.result(operand->codes)), arrays.append(call.result(operand->scales));
}

// Returns the codes and scales of the input, and then those of its transpose if that is asked for.
py::list cast_input(const LinearOptions& options, py::handle x, bool transposed) {
  Call call("Linear");
  const ops::LinearCasts casts =
      ops::linear_cast(call, options.input(call, "input", x), options.recipe.input, transposed);
  py::list results;
  append_operand(results, call, casts.rows), append_operand(results, call, casts.transposed);
  return results;
}

// Returns y, and then the codes and scales for wgrad and for dgrad, where those are needed. `casts` is None, or in the
// form that `cast_input` gives.
py::list forward(const LinearOptions& options, py::handle x, py::handle casts, py::handle weight, py::handle bias,
                 DType dtype, bool needs_dx, bool needs_dw) {
  Call call("Linear");
  const auto input = options.input(call, "input", x), matrix = options.input(call, "weight", weight);
  if (input.ndim() < 1 || matrix.ndim() != 2) call.fail("weight has shape ", matrix.shape, "; give the layer a matrix");
  const auto addend = bias.is_none() ? std::nullopt : std::optional(options.input(call, "bias", bias));
  const auto given = options.casts(call, casts, options.recipe.input.block, false);
  ops::LinearSaved saved;
  py::list results;
  results.append(call.result(ops::linear_forward(call, input, given, matrix, addend, options.recipe,
                                                 options.gemm_to(dtype), needs_dx, needs_dw, saved)));
  if (given && needs_dw) results.append(casts[py::int_(2)]), results.append(casts[py::int_(3)]);
  append_operand(results, call, saved.input_t), append_operand(results, call, saved.weight_t);
  return results;
}

// `saved` is what `forward` gave after y. A gradient that is added to its target comes back as None.
py::tuple backward(const LinearOptions& options, py::handle dy, py::handle casts, const py::sequence& saved,
                   py::handle dx_target, py::handle dw_target, bool wants_dbias) {
  Call call("Linear");
  const auto gradient = options.input(call, "the gradient", dy);
  const auto dgrad = options.gradient_gemm(call, dx_target), wgrad = options.gradient_gemm(call, dw_target);
  const auto given = options.casts(call, casts, options.recipe.gradient.block, wgrad.has_value());
  ops::LinearSaved operands;
  if (wgrad) operands.input_t = options.operand(call, saved, 0, options.recipe.input.block);
  if (dgrad) operands.weight_t = options.operand(call, saved, saved.size() - 2, options.recipe.weight.block);
  const auto [dx, dw, dbias] =
      ops::linear_backward(call, gradient, given, operands, options.recipe, dgrad, wgrad, wants_dbias);
  const auto array = [&](const std::optional<ops::TensorView>& view, bool is_total) {
    if (is_total) call.mark_written(*view);
    return view && !is_total ? call.result(*view) : py::none();
  };
  return py::make_tuple(array(dx, dgrad && dgrad->total), array(dw, wgrad && wgrad->total), array(dbias, false));
}

}  // namespace

void bind_linear(py::module_& module) {
  using Storage = const LinearOptions::Storage&;
  py::class_<LinearOptions>(module, "LinearOptions")
      .def(py::init<Storage, Storage, Storage, py::handle, py::handle, const py::capsule&>());
  module.def("linear_cast", cast_input);
  module.def("linear_forward", forward);
  module.def("linear_backward", backward);
}

}  // namespace mixprec::bindings
