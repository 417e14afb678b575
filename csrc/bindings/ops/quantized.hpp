// mixprec.Quantized, whose attributes the extension reads and sets itself.
#pragma once

#include "bindings/call.hpp"

namespace mixprec::bindings {

// The row of kQuantFormats with this name, in any letter case, or null.
inline const QuantFormat* find_quant_format(py::handle name) {
  if (!PyUnicode_Check(name.ptr())) return nullptr;
  const py::object lower = called(name.attr("lower"));
  for (const QuantFormat& format : kQuantFormats)
    if (PyUnicode_CompareWithASCIIString(lower.ptr(), format.name) == 0) return &format;
  return nullptr;
}

// The `block` argument, with the format's own in place of None.
py::object block_of(const Call& call, const QuantFormat& format, handle argument, bool may_be_transposed);

struct Quantized {
  py::object data, scale, block;
  py::object encoding = py::none();  // For a block or integer format: its name, the packed axis, and whether it is odd.
  py::object tensor_scale = py::none();

  static std::optional<Quantized> from(py::handle object) {
    if (!is_instance(object, hooks().quantized_class)) return std::nullopt;
    Quantized parts{object.attr(names().data), object.attr(names().scale), object.attr(names().block),
                    object.attr(names().encoding)};
    if (!parts.encoding.is_none()) parts.tensor_scale = object.attr(names().tensor_scale);
    return parts;
  }

  // The arrays of a new result.
  static Quantized from(Call& call, const ops::QuantizedView& view, const py::object& block) {
    Quantized parts{call.result(view.codes), call.result(view.scales), block};
    const auto& [format, packing, tensor_scale] = view.encoding;
    if (format) parts.encoding = encoding_of(*format, packing);
    if (tensor_scale) parts.tensor_scale = call.result(*tensor_scale);
    return parts;
  }

  static py::object encoding_of(const QuantFormat& format, ops::Packing packing) {
    return py::make_tuple(format.name, packing.axis, packing.is_odd);
  }

  static bool is_partial_view(py::handle object) { return object.attr(names().is_partial).cast<bool>(); }

  py::object& part(size_t index) { return index == 0 ? data : index == 1 ? scale : tensor_scale; }

  // Without the tensor scale.
  ops::Encoding decoded() const {
    if (encoding.is_none()) return {};
    const auto [name, axis, is_odd] = encoding.cast<std::tuple<py::object, int, bool>>();
    return {find_quant_format(name), {axis, is_odd}};
  }

  // take(attribute, array) gives the view of each array.
  template <class Take>
  ops::QuantizedView view(Take take) const {
    ops::QuantizedView result{take("data", data), take("scale", scale), block.cast<ops::Block>(), decoded()};
    if (!tensor_scale.is_none()) result.encoding.tensor_scale = take("tensor_scale", tensor_scale);
    return result;
  }

  ops::QuantizedView input(Call& call) const {
    return view([&](const char* name, py::handle array) { return call.input(name, array); });
  }

  // It skips the constructor's checks.
  py::object to_python(bool is_partial = false) const {
    auto* const type = reinterpret_cast<PyTypeObject*>(hooks().quantized_class.ptr());
    py::object object = owned(type->tp_new(type, py::tuple().ptr(), nullptr));
    store_in(object);
    if (is_partial) py::setattr(object, names().is_partial, py::bool_(true));
    return object;
  }

  void store_in(py::handle object) const {
    py::setattr(object, names().data, data);
    py::setattr(object, names().scale, scale);
    py::setattr(object, names().block, block);
    if (!encoding.is_none()) {
      py::setattr(object, names().encoding, encoding);
      py::setattr(object, names().tensor_scale, tensor_scale);
    }
  }

 private:
  struct Names {
    py::handle data = interned("_data"), scale = interned("_scale"), block = interned("_block"),
               encoding = interned("_encoding"), tensor_scale = interned("_tensor_scale"),
               is_partial = interned("_is_partial_view");
  };
  static const Names& names() {
    static const Names all;
    return all;
  }
};

}  // namespace mixprec::bindings
