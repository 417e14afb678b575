#include "bindings/lists.hpp"

#include <pybind11/numpy.h>

#include <unordered_set>

namespace mixprec::bindings {
namespace {

bool is_sequence(py::handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

// What nested lists hold, at any depth.
struct Leaves {
  bool are_integers = true, are_python_numbers = true, have_mask = false;

  explicit Leaves(py::handle value) {
    const py::object masked_module = py::module_::import("sys").attr("modules").attr("get")("numpy.ma");
    const py::object masked = py::getattr(masked_module, "MaskedArray", py::tuple());
    std::vector pending{value};
    std::unordered_set<PyObject*> seen;  // A list may hold itself.
    while (!pending.empty()) {
      const py::handle item = pending.back();
      pending.pop_back();
      if (is_sequence(item)) {
        PyObject** const items = PySequence_Fast_ITEMS(item.ptr());
        if (seen.insert(item.ptr()).second) pending.insert(pending.end(), items, items + Py_SIZE(item.ptr()));
      } else if (!PyRange_Check(item.ptr())) {
        are_integers = are_integers && is_integer(item);
        are_python_numbers = are_python_numbers && is_listed(item);
        have_mask = have_mask || (!is_listed(item) && py::isinstance(item, masked));
      }
    }
  }
};

// `convert` gives NumPy's array of the value. `fault` says what is wrong if NumPy or `convert` refuses it.
template <class Convert>
View listed(std::string_view function, std::string_view name, py::handle value, std::string_view fault,
            Convert convert) {
  const auto refusal = [&](const auto&... parts) {
    return ops::TypeError(ops::concat(function, ": ", name, " ", parts...));
  };
  const Leaves leaves(value);
  // NumPy would read a masked array's data and drop its mask.
  if (leaves.have_mask) throw refusal("holds a masked array, whose mask would be lost; pass its filled(value)");
  try {
    View view = view_of(function, name, convert(leaves, py::module_::import("numpy").attr("array")));
    view.writable = false;
    return view;
  } catch (const py::error_already_set& error) {
    const py::tuple refusals = py::make_tuple(py::handle(PyExc_TypeError), py::handle(PyExc_ValueError),
                                              py::handle(PyExc_OverflowError), py::handle(PyExc_RuntimeError));
    if (!error.matches(refusals)) throw;
    throw refusal(fault, " in rows of equal length (", std::string(py::str(error.value())), "); pass an array");
  }
}

}  // namespace

bool is_listed(py::handle value) {
  return is_sequence(value) || PyRange_Check(value.ptr()) || PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr());
}

View listed_numbers(std::string_view function, std::string_view name, py::handle value) {
  return listed(function, name, value, "is not made of real numbers", [&](const Leaves& leaves, py::handle make) {
    if (leaves.are_python_numbers) return make(value, "float64");
    const py::array array = make(value);
    if (!py::module_::import("numpy").attr("can_cast")(array.dtype(), "float64").cast<bool>()) {
      PyErr_Format(PyExc_TypeError, "it reads as %S", array.dtype().ptr());
      throw py::error_already_set();
    }
    return array.attr("astype")("float64");
  });
}

View listed_integers(std::string_view function, std::string_view name, py::handle value) {
  constexpr std::string_view kFault = "is not made of integers";
  return listed(function, name, value, kFault, [&](const Leaves& leaves, py::handle make) -> py::object {
    if (leaves.are_integers) return make(value, "int64");
    const py::array array = make(value);
    if (array.dtype().kind() != 'i')
      throw ops::TypeError(ops::concat(function, ": ", name,
                                       " holds something other than 64-bit integers. As an array, ", name,
                                       " has dtype ", std::string(py::str(array.dtype())), "; pass integers"));
    return array;
  });
}

}  // namespace mixprec::bindings
