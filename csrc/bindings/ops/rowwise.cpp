// Softmax, the norms, the losses and the elementwise functions. Each ends with `out` and the result's dtype or None.
#include <pybind11/numpy.h>

#include "bindings/call.hpp"
#include "ops/rowwise/elementwise.hpp"
#include "ops/rowwise/loss.hpp"
#include "ops/rowwise/norm.hpp"
#include "ops/rowwise/softmax.hpp"

namespace mixprec::bindings {
namespace {

using OutDType = std::optional<DType>;
// dloss itself, and its value if it is a number or a NumPy scalar array.
using DlossArguments = std::pair<py::object, std::optional<double>>;
// The targets, whether they were made from a list, and ignore_index.
using TargetArguments = std::tuple<py::object, bool, int64_t>;

ops::Dloss dloss_input(Call& call, const DlossArguments& arguments) {
  const auto& [dloss, number] = arguments;
  if (number) return {std::nullopt, *number, py::isinstance<py::array>(dloss)};
  return {call.input("dloss", dloss)};
}

// Targets that were made from a list may go with logits of any library.
ops::CrossEntropyInputs cross_entropy_inputs(Call& call, py::handle logits, const TargetArguments& arguments,
                                             Reduction reduction) {
  const auto& [targets, were_listed, ignore_index] = arguments;
  return {call.input("logits", logits), were_listed ? call.view("targets", targets) : call.input("targets", targets),
          ignore_index, reduction};
}

void bind_elementwise(py::module_& module) {
  // A row for each function of one array, under its public name.
  py::enum_<ElementwiseFunction>(module, "ElementwiseFunction")
      .value("exp", ElementwiseFunction::kExp)
      .value("log", ElementwiseFunction::kLog)
      .value("pow", ElementwiseFunction::kPow);
  module.def("elementwise", [](std::string_view name, ElementwiseFunction function, py::handle x, double exponent,
                               py::handle out, OutDType dtype) {
    Call call(name);
    const auto source = call.input("x", x);
    return call.result(ops::elementwise(call, function, source, exponent, {call.out(out), dtype}), out);
  });
}

void bind_softmax(py::module_& module, bool is_log, const char* name, const char* backward_name) {
  module.def(name, [=](py::handle x, ops::IntegerArgument axis, py::handle out, OutDType dtype) {
    Call call(name);
    const auto source = call.input("x", x);
    return call.result(ops::softmax(call, is_log, source, axis, {call.out(out), dtype}), out);
  });
  module.def(
      backward_name, [=](py::handle dy, py::handle y, ops::IntegerArgument axis, py::handle out, OutDType dtype) {
        Call call(backward_name);
        const auto output = call.input("y", y), gradient = call.input("dy", dy);
        return call.result(ops::softmax_backward(call, is_log, gradient, output, axis, {call.out(out), dtype}), out);
      });
}

void bind_norms(py::module_& module) {
  py::enum_<ops::NormKind>(module, "NormKind")
      .value("layer", ops::NormKind::kLayer)
      .value("rms", ops::NormKind::kRms)
      .value("group", ops::NormKind::kGroup);
  module.def("normalize", [](std::string_view function, ops::NormKind kind, py::handle x, ops::IntegerArgument groups,
                             py::handle weight, py::handle bias, double eps, py::handle out, OutDType dtype) {
    Call call(function);
    const ops::NormInputs inputs{
        kind, call.input("x", x), call.optional_input("weight", weight), call.optional_input("bias", bias), groups,
        eps};
    return call.result(ops::normalize(call, inputs, {call.out(out), dtype}), out);
  });
  module.def("normalize_backward", [](std::string_view function, ops::NormKind kind, py::handle dy, py::handle x,
                                      ops::IntegerArgument groups, py::handle weight, double eps, py::handle out,
                                      OutDType dtype) {
    Call call(function);
    const auto source = call.input("x", x), gradient = call.input("dy", dy);
    const ops::NormInputs inputs{kind, source, call.optional_input("weight", weight), std::nullopt, groups, eps};
    const auto gradients = ops::normalize_backward(call, gradient, inputs, {call.out(out), dtype});
    py::tuple arrays(gradients.size());
    for (size_t i = 0; i < gradients.size(); ++i) arrays[i] = call.result(gradients[i], i == 0 ? out : py::none());
    return arrays;
  });
}

void bind_losses(py::module_& module) {
  py::enum_<Reduction>(module, "Reduction")
      .value("mean", Reduction::kMean)
      .value("sum", Reduction::kSum)
      .value("none", Reduction::kNone);
  module.def("cross_entropy", [](py::handle logits, const TargetArguments& targets, Reduction reduction, py::handle out,
                                 OutDType dtype) {
    Call call("cross_entropy");
    const auto inputs = cross_entropy_inputs(call, logits, targets, reduction);
    return call.result(ops::cross_entropy(call, inputs, {call.out(out), dtype}), out);
  });
  module.def("cross_entropy_backward",
             [](const DlossArguments& dloss, py::handle logits, const TargetArguments& targets, Reduction reduction,
                py::handle out, OutDType dtype) {
               Call call("cross_entropy_backward");
               const auto inputs = cross_entropy_inputs(call, logits, targets, reduction);
               const auto gradient = dloss_input(call, dloss);
               return call.result(ops::cross_entropy_backward(call, gradient, inputs, {call.out(out), dtype}), out);
             });
  module.def("mse_loss", [](py::handle x, py::handle target, Reduction reduction, py::handle out, OutDType dtype) {
    Call call("mse_loss");
    const auto source = call.input("x", x), wanted = call.input("target", target);
    return call.result(ops::mse_loss(call, source, wanted, reduction, {call.out(out), dtype}), out);
  });
  module.def("mse_loss_backward", [](const DlossArguments& dloss, py::handle x, py::handle target, Reduction reduction,
                                     py::handle out, OutDType dtype) {
    Call call("mse_loss_backward");
    const auto source = call.input("x", x), wanted = call.input("target", target);
    const auto gradient = dloss_input(call, dloss);
    return call.result(ops::mse_loss_backward(call, gradient, source, wanted, reduction, {call.out(out), dtype}), out);
  });
}

}  // namespace

void bind_rowwise(py::module_& module) {
  bind_elementwise(module);
  bind_softmax(module, false, "softmax", "softmax_backward");
  bind_softmax(module, true, "log_softmax", "log_softmax_backward");
  bind_norms(module);
  bind_losses(module);
}

}  // namespace mixprec::bindings
