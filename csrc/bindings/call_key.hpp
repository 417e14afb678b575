// A call's arguments as a key, in a fraction of the time that Python would take. See python/mixprec/_core/repeats.py.
#pragma once

#include <bit>

#include "bindings/bindings.hpp"

namespace mixprec::bindings {

struct KeyedCall {
  py::object key;
  std::vector<py::object> arrays;
  std::vector<uintptr_t> pointers;
};

class KeyMaker {
 public:
  KeyMaker(py::dict glances, py::dict containers, py::set plain, uintptr_t alignment)
      : glances_(glances), containers_(containers), plain_(plain), alignment_(alignment) {}

  // Nothing if the call has no arrays, or a value for which no key can stand.
  std::optional<KeyedCall> make(py::handle function, py::handle ambient, const py::tuple& args,
                                const py::dict& kwargs) const {
    KeyedCall call;
    Parts parts;
    parts.reserve(48), call.arrays.reserve(8), call.pointers.reserve(8);  // Growing them would take as long again.
    for (const py::handle value : args)
      if (!add(value, parts, call)) return {};
    for (const auto [name, value] : kwargs) {
      keep(name, parts);
      if (!add(value, parts, call)) return {};
    }
    if (call.arrays.empty()) return {};
    keep(function, parts), keep(ambient, parts);
    call.key = py::tuple(parts.size());
    for (size_t i = 0; i < parts.size(); ++i) PyTuple_SET_ITEM(call.key.ptr(), i, parts[i].release().ptr());
    return call;
  }

 private:
  using Parts = std::vector<py::object>;

  static void keep(py::handle value, Parts& parts) { parts.push_back(py::reinterpret_borrow<py::object>(value)); }

  // A value's type counts, since 1, 1.0 and True are equal but not equally allowed.
  bool add(py::handle value, Parts& parts, KeyedCall& call) const {
    const py::handle kind = py::type::handle_of(value);
    keep(kind, parts);
    if (PyObject* const glance = PyDict_GetItem(glances_.ptr(), kind.ptr())) {
      const py::object seen = called(glance, value);
      if (seen.is_none()) return false;
      const auto pointer = py::handle(PyTuple_GET_ITEM(seen.ptr(), 0)).cast<uintptr_t>();
      for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(seen.ptr()); ++i) keep(PyTuple_GET_ITEM(seen.ptr(), i), parts);
      parts.push_back(py::int_(pointer % alignment_));
      keep(value, call.arrays);
      call.pointers.push_back(pointer);
    } else if (PySet_Contains(plain_.ptr(), kind.ptr()) == 1) {
      keep(value, parts);
    } else if (PyFloat_CheckExact(value.ptr())) {  // -0.0 equals 0.0, and NaN nothing.
      parts.push_back(py::int_(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value.ptr()))));
    } else if (PyObject* const container = PyDict_GetItem(containers_.ptr(), kind.ptr())) {
      const py::tuple split = called(PyTuple_GET_ITEM(container, 0), value);
      keep(PyTuple_GET_ITEM(split.ptr(), 0), parts);
      for (size_t i = 1; i < split.size(); ++i)
        if (!add(PyTuple_GET_ITEM(split.ptr(), i), parts, call)) return false;
    } else {
      return false;
    }
    return true;
  }

  py::dict glances_, containers_;
  py::set plain_;
  uintptr_t alignment_;
};

}  // namespace mixprec::bindings
