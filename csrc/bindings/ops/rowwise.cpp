// Softmax, the norms, the losses and the elementwise functions. Each ends with `out` and `out_dtype`.
#include <pybind11/numpy.h>

#include "bindings/ops/options.hpp"
#include "ops/rowwise/elementwise.hpp"
#include "ops/rowwise/loss.hpp"
#include "ops/rowwise/norm.hpp"
#include "ops/rowwise/softmax.hpp"
#include "ops/rowwise/swiglu.hpp"

namespace mixprec::bindings {
namespace {

// A row for each function of one array, under its public name.
constexpr Named<ElementwiseFunction> kElementwiseFunctions[] = {
    {"exp", ElementwiseFunction::kExp}, {"log", ElementwiseFunction::kLog}, {"pow", ElementwiseFunction::kPow}};
constexpr Named<Reduction> kReductions[] = {
    {"mean", Reduction::kMean}, {"sum", Reduction::kSum}, {"none", Reduction::kNone}};

// The result's dtype is `out_dtype`, else that of `out`, else the autocast region's, else the operator's default.
ops::OutputOptions output_options(Call& call, handle out, handle out_dtype, std::string_view name = "out") {
  using enum DType;
  const auto dtype = call.argument("out_dtype", out_dtype).optional_dtype({{kFp32, kBf16, kFp16, kE4m3, kE5m2, kFp64}});
  return {call.out(out, name), dtype || !out.is_none() ? dtype : call.autocast_type(), name};
}

// A NumPy scalar array counts as a number, so that a new scaler's scale may go with arrays of any library.
ops::Dloss dloss_input(Call& call, handle dloss) {
  if (Py_TYPE(dloss.ptr()) == py::detail::npy_api::get().PyArray_Type_)
    if (const auto array = dloss.cast<py::array>(); array.ndim() == 0 && array.dtype().kind() == 'f')
      return {std::nullopt, dloss.cast<double>(), true};
  if (!is_number(dloss)) return {call.input("dloss", dloss)};
  if (PyLong_Check(dloss.ptr())) return {std::nullopt, call.argument("dloss", dloss).number()};
  return {std::nullopt, py::float_(py::reinterpret_borrow<py::object>(dloss))};  // A float need not be finite.
}

ops::CrossEntropyInputs cross_entropy_inputs(Call& call, handle logits, handle targets, handle ignore_index,
                                             handle reduction) {
  return {call.input("logits", logits), call.integers("targets", targets),
          call.integer("ignore_index", ignore_index.ptr(), INT64_MIN, INT64_MAX),
          call.argument("reduction", reduction).choice(kReductions)};
}

void bind_elementwise(py::module_& module) {
  module.def("elementwise", [](handle name, handle x, handle p, handle out, handle out_dtype) {
    Call call(name.cast<std::string_view>());
    const ElementwiseFunction function = call.argument("function", name).choice(kElementwiseFunctions);
    const double exponent = call.argument("p", p).number();
    const auto source = call.input("x", x);
    return call.result(ops::elementwise(call, function, source, exponent, output_options(call, out, out_dtype)), out);
  });
}

void bind_swiglu(py::module_& module) {
  module.def("swiglu", [](handle gate, handle up, handle out, handle out_dtype) {
    Call call("swiglu");
    const ops::SwigluInputs inputs{call.input("gate", gate), call.input("up", up)};
    return call.result(ops::swiglu(call, inputs, {output_options(call, out, out_dtype)})[0], out);
  });
  module.def("swiglu_backward", [](handle dy, handle gate, handle up, handle out, handle out_dtype) {
    Call call("swiglu_backward");
    if (!out.is_none() && !((PyTuple_Check(out.ptr()) || PyList_Check(out.ptr())) && py::len(out) == 2))
      call.argument("out", out).refuse(false, "a pair of arrays, for dgate and dup");
    const auto [first, second] = out.is_none() ? std::pair<py::object, py::object>(py::none(), py::none())
                                               : out.cast<std::pair<py::object, py::object>>();
    const ops::SwigluInputs inputs{call.input("gate", gate), call.input("up", up), call.input("dy", dy)};
    const auto gradients = ops::swiglu(
        call, inputs,
        {output_options(call, first, out_dtype, "out[0]"), output_options(call, second, out_dtype, "out[1]")});
    return py::make_tuple(call.result(gradients[0], first), call.result(gradients[1], second));
  });
  // For mixprec.torch. It returns the codes and the scales of each operand in turn, and `dy` may be None.
  module.def("quantize_swiglu", [](handle gate, handle up, handle dy) {
    Call call("Linear");
    const ops::SwigluInputs inputs{call.input("gate", gate), call.input("up", up), call.optional_input("dy", dy)};
    py::list arrays;
    for (const ops::QuantizedView& operand : ops::quantize_swiglu(call, inputs, scale_rule(DType::kE4m3)))
      arrays.append(call.result(operand.codes)), arrays.append(call.result(operand.scales));
    return arrays;
  });
}

void bind_softmax(py::module_& module, bool is_log, const char* name, const char* backward_name) {
  module.def(name, [=](handle x, handle axis, handle out, handle out_dtype) {
    Call call(name);
    const auto source = call.input("x", x);
    return call.result(ops::softmax(call, is_log, source, axis.ptr(), output_options(call, out, out_dtype)), out);
  });
  module.def(backward_name, [=](handle dy, handle y, handle axis, handle out, handle out_dtype) {
    Call call(backward_name);
    const auto output = call.input("y", y), gradient = call.input("dy", dy);
    const auto options = output_options(call, out, out_dtype);
    return call.result(ops::softmax_backward(call, is_log, gradient, output, axis.ptr(), options), out);
  });
}

void bind_norms(py::module_& module) {
  py::enum_<ops::NormKind>(module, "NormKind")
      .value("layer", ops::NormKind::kLayer)
      .value("rms", ops::NormKind::kRms)
      .value("group", ops::NormKind::kGroup);
  module.def("normalize", [](std::string_view function, ops::NormKind kind, handle x, handle groups, handle weight,
                             handle bias, handle eps, handle out, handle out_dtype) {
    Call call(function);
    const ops::NormInputs inputs{kind,
                                 call.input("x", x),
                                 call.optional_input("weight", weight),
                                 call.optional_input("bias", bias),
                                 groups.ptr(),
                                 call.argument("eps", eps).number(0)};
    return call.result(ops::normalize(call, inputs, output_options(call, out, out_dtype)), out);
  });
  module.def("normalize_backward", [](std::string_view function, ops::NormKind kind, handle dy, handle x, handle groups,
                                      handle weight, handle eps, handle out, handle out_dtype) {
    Call call(function);
    const auto source = call.input("x", x), gradient = call.input("dy", dy);
    const ops::NormInputs inputs{kind,         source,       call.optional_input("weight", weight),
                                 std::nullopt, groups.ptr(), call.argument("eps", eps).number(0)};
    const auto gradients = ops::normalize_backward(call, gradient, inputs, output_options(call, out, out_dtype));
    py::tuple arrays(gradients.size());
    for (size_t i = 0; i < gradients.size(); ++i) arrays[i] = call.result(gradients[i], i == 0 ? out : py::none());
    return arrays;
  });
}

void bind_losses(py::module_& module) {
  module.def("cross_entropy",
             [](handle logits, handle targets, handle ignore_index, handle reduction, handle out, handle out_dtype) {
               Call call("cross_entropy");
               const auto inputs = cross_entropy_inputs(call, logits, targets, ignore_index, reduction);
               return call.result(ops::cross_entropy(call, inputs, output_options(call, out, out_dtype)), out);
             });
  module.def("cross_entropy_backward", [](handle dloss, handle logits, handle targets, handle ignore_index,
                                          handle reduction, handle out, handle out_dtype) {
    Call call("cross_entropy_backward");
    const auto inputs = cross_entropy_inputs(call, logits, targets, ignore_index, reduction);
    const auto gradient = dloss_input(call, dloss);
    return call.result(ops::cross_entropy_backward(call, gradient, inputs, output_options(call, out, out_dtype)), out);
  });
  module.def("mse_loss", [](handle x, handle target, handle reduction, handle out, handle out_dtype) {
    Call call("mse_loss");
    const Reduction mode = call.argument("reduction", reduction).choice(kReductions);
    const auto source = call.input("x", x), wanted = call.input("target", target);
    return call.result(ops::mse_loss(call, source, wanted, mode, output_options(call, out, out_dtype)), out);
  });
  module.def("mse_loss_backward",
             [](handle dloss, handle x, handle target, handle reduction, handle out, handle out_dtype) {
               Call call("mse_loss_backward");
               const Reduction mode = call.argument("reduction", reduction).choice(kReductions);
               const auto source = call.input("x", x), wanted = call.input("target", target);
               const auto gradient = dloss_input(call, dloss);
               const auto options = output_options(call, out, out_dtype);
               return call.result(ops::mse_loss_backward(call, gradient, source, wanted, mode, options), out);
             });
}

}  // namespace

void bind_rowwise(py::module_& module) {
  bind_elementwise(module);
  bind_swiglu(module);
  bind_softmax(module, false, "softmax", "softmax_backward");
  bind_softmax(module, true, "log_softmax", "log_softmax_backward");
  bind_norms(module);
  bind_losses(module);
}

}  // namespace mixprec::bindings
