#include "ops/conv/conv.hpp"

#include "bindings/ops/options.hpp"

namespace mixprec::bindings {
namespace {

// The items of a tuple or a list of `count`, or else none.
std::span<PyObject*> items_of(handle value, int count) {
  const bool is_listed = (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) && Py_SIZE(value.ptr()) == count;
  return {is_listed ? PySequence_Fast_ITEMS(value.ptr()) : nullptr, size_t(is_listed ? count : 0)};
}

ops::ConvOptions::Pair pair_of(const Argument& argument, int64_t least, std::string_view names = "") {
  const std::span items = items_of(argument.value, 2);
  const std::array<py::object, 2> sides{py::reinterpret_borrow<py::object>(items.empty() ? argument.value : items[0]),
                                        py::reinterpret_borrow<py::object>(items.empty() ? argument.value : items[1])};
  ops::ConvOptions::Pair pair;
  for (int axis = 0; axis < 2; ++axis) {
    const bool has_right_type = is_integer(sides[axis]);
    pair[axis] = has_right_type ? saturated_integer(sides[axis]) : -1;
    if (pair[axis] < least || pair[axis] > ops::kMostImageLength)
      argument.refuse(has_right_type, ops::concat(names, "an integer from ", least, " to ", ops::kMostImageLength,
                                                  ", or two for the height and the width"));
  }
  return pair;
}

std::optional<ops::ConvOptions::Pair> padding_of(const Argument& padding) {
  if (!PyUnicode_Check(padding.value.ptr())) return pair_of(padding, 0, "'same', 'valid', ");
  constexpr Named<bool> kIsSame[] = {{"same", true}, {"valid", false}};
  return padding.choice(kIsSame) ? std::nullopt : std::optional(ops::ConvOptions::Pair{});
}

ops::ConvOptions conv_options(Call& call, handle stride, handle padding, handle dilation, handle groups, handle compute,
                              handle emulate) {
  ops::ConvOptions options{pair_of(call.argument("stride", stride), 1), pair_of(call.argument("dilation", dilation), 1),
                           padding_of(call.argument("padding", padding)),
                           call.integer("groups", groups.ptr(), 1, ops::kMostImageLength),
                           plain_matmul_options(call.function(), emulate)};
  options.product.compute = compute_of(call.argument("compute", compute));
  options.product.autocast = call.autocast_type();
  return options;
}

std::array<bool, 3> output_mask_of(const Call& call, handle mask) {
  if (items_of(mask, 3).empty())
    call.argument("output_mask", mask).refuse(false, "three flags, for dx, dweight and dbias");
  const py::tuple flags = py::reinterpret_borrow<py::object>(mask);
  const auto flag = [&](int i) { return call.argument("output_mask", PyTuple_GET_ITEM(flags.ptr(), i)).flag(); };
  return {flag(0), flag(1), flag(2)};
}

}  // namespace

void bind_conv(py::module_& module) {
  module.def("conv2d",
             [](handle x, handle weight, handle bias, handle out, handle out_dtype, handle stride, handle padding,
                handle dilation, handle groups, handle compute, handle emulate, handle device) {
               Call call("conv2d");
               ops::ConvOptions options = conv_options(call, stride, padding, dilation, groups, compute, emulate);
               options.product.out_dtype = product_type(call.argument("out_dtype", out_dtype));
               const auto images = call.input("x", x), filters = call.input("weight", weight);
               const auto biases = call.optional_input("bias", bias);
               call.choose_device(device);
               return call.result(ops::conv2d(call, images, filters, biases, options, call.out(out)), out);
             });
  module.def(
      "conv2d_backward", [](handle dy, handle x, handle weight, handle output_mask, handle stride, handle padding,
                            handle dilation, handle groups, handle compute, handle emulate, handle device) {
        Call call("conv2d_backward");
        const ops::ConvOptions options = conv_options(call, stride, padding, dilation, groups, compute, emulate);
        const std::array wanted = output_mask_of(call, output_mask);
        const auto gradient = call.input("dy", dy), images = call.input("x", x), filters = call.input("weight", weight);
        call.choose_device(device);
        const ops::ConvGradients gradients = ops::conv2d_backward(call, gradient, images, filters, options, wanted);
        py::tuple arrays(gradients.size());
        for (size_t i = 0; i < gradients.size(); ++i)
          arrays[i] = gradients[i] ? call.result(*gradients[i]) : py::none();
        return arrays;
      });
}

}  // namespace mixprec::bindings
