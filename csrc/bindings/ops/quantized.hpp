// mixprec.Quantized, whose attributes the extension reads and sets itself.
#pragma once

#include "bindings/call.hpp"

namespace mixprec::bindings {

struct Quantized {
  py::object data, scale, block;

  static std::optional<Quantized> from(py::handle object) {
    if (!is_instance(object, hooks().quantized_class)) return std::nullopt;
    return {{object.attr(names().data), object.attr(names().scale), object.attr(names().block)}};
  }

  // It skips the constructor's checks.
  py::object to_python() const {
    auto* const type = reinterpret_cast<PyTypeObject*>(hooks().quantized_class.ptr());
    py::object object = owned(type->tp_new(type, py::tuple().ptr(), nullptr));
    py::setattr(object, names().data, data);
    py::setattr(object, names().scale, scale);
    py::setattr(object, names().block, block);
    return object;
  }

 private:
  struct Names {
    py::handle data = interned("_data"), scale = interned("_scale"), block = interned("_block");
  };
  static const Names& names() {
    static const Names all;
    return all;
  }
};

}  // namespace mixprec::bindings
