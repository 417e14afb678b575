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
    if (format) parts.encoding = py::make_tuple(format->name, packing.axis, packing.is_odd);
    if (tensor_scale) parts.tensor_scale = call.result(*tensor_scale);
    return parts;
  }

  // take(attribute, array) gives the view of each array.
  template <class Take>
  ops::QuantizedView view(Take take) const {
    ops::QuantizedView result{take("data", data), take("scale", scale), block.cast<ops::Block>()};
    if (encoding.is_none()) return result;
    const auto [name, axis, is_odd] = encoding.cast<std::tuple<py::object, int, bool>>();
    result.encoding = {find_quant_format(name), {axis, is_odd}};
    if (!tensor_scale.is_none()) result.encoding.tensor_scale = take("tensor_scale", tensor_scale);
    return result;
  }

  ops::QuantizedView input(Call& call) const {
    return view([&](const char* name, py::handle array) { return call.input(name, array); });
  }

  // It skips the constructor's checks.
  py::object to_python() const {
    auto* const type = reinterpret_cast<PyTypeObject*>(hooks().quantized_class.ptr());
    py::object object = owned(type->tp_new(type, py::tuple().ptr(), nullptr));
    py::setattr(object, names().data, data);
    py::setattr(object, names().scale, scale);
    py::setattr(object, names().block, block);
    if (!encoding.is_none()) {
      py::setattr(object, names().encoding, encoding);
      py::setattr(object, names().tensor_scale, tensor_scale);
    }
    return object;
  }

 private:
  struct Names {
    py::handle data = interned("_data"), scale = interned("_scale"), block = interned("_block"),
               encoding = interned("_encoding"), tensor_scale = interned("_tensor_scale");
  };
  static const Names& names() {
    static const Names all;
    return all;
  }
};

}  // namespace mixprec::bindings
