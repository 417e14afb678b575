// A call's arguments as a key, in a fraction of the time that Python would take. See python/mixprec/_repeats.py.
#include <bit>

#include "bindings/bindings.hpp"

namespace mixprec::bindings {
namespace {

py::object called(PyObject* function, py::handle argument) {
  PyObject* const result = PyObject_CallOneArg(function, argument.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

struct KeyMaker {
  py::dict glances, containers;
  py::set plain;
  uintptr_t alignment;

  struct Parts {
    py::list key, arrays, pointers;
  };

  // A value's type counts, since 1, 1.0 and True are equal but not equally allowed.
  bool add(py::handle value, Parts& parts) const {
    const py::handle kind = py::type::handle_of(value);
    parts.key.append(kind);
    if (PyObject* const glance = PyDict_GetItem(glances.ptr(), kind.ptr())) {
      const py::object seen = called(glance, value);
      if (seen.is_none()) return false;
      const py::handle pointer = PyTuple_GET_ITEM(seen.ptr(), 0);
      for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(seen.ptr()); ++i)
        parts.key.append(py::handle(PyTuple_GET_ITEM(seen.ptr(), i)));
      parts.key.append(pointer.cast<uintptr_t>() % alignment);
      parts.arrays.append(value);
      parts.pointers.append(pointer);
    } else if (plain.contains(kind)) {
      parts.key.append(value);
    } else if (PyFloat_CheckExact(value.ptr())) {  // -0.0 equals 0.0, and NaN nothing.
      parts.key.append(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value.ptr())));
    } else if (PyObject* const container = PyDict_GetItem(containers.ptr(), kind.ptr())) {
      const py::tuple split = called(PyTuple_GET_ITEM(container, 0), value);
      parts.key.append(split[0]);
      for (size_t i = 1; i < split.size(); ++i)
        if (!add(split[i], parts)) return false;
    } else {
      return false;
    }
    return true;
  }

  py::object make(py::handle function, py::handle ambient, const py::tuple& args, const py::dict& kwargs) const {
    Parts parts;
    for (const py::handle value : args)
      if (!add(value, parts)) return py::none();
    for (const auto [name, value] : kwargs) {
      parts.key.append(name);
      if (!add(value, parts)) return py::none();
    }
    if (parts.arrays.empty()) return py::none();
    parts.key.append(function);
    parts.key.append(ambient);
    return py::make_tuple(py::tuple(parts.key), parts.arrays, parts.pointers);
  }
};

}  // namespace

void bind_call_key(py::module_& module) {
  module.def("key_maker", [](py::dict glances, py::dict containers, py::set plain, uintptr_t alignment) {
    return py::cpp_function([maker = KeyMaker{glances, containers, plain, alignment}](
                                py::handle function, py::handle ambient, const py::tuple& args,
                                const py::dict& kwargs) { return maker.make(function, ambient, args, kwargs); });
  });
}

}  // namespace mixprec::bindings
