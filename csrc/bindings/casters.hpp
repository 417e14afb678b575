// How the operators' small value types cross from Python and back.
#pragma once

#include "bindings/bindings.hpp"
#include "ops/blocks.hpp"
#include "ops/cast.hpp"

namespace mixprec::bindings {

// Python's or NumPy's, but not a bool.
inline bool is_integer(py::handle value) {
  return PyLong_Check(value.ptr()) ? !PyBool_Check(value.ptr())
                                   : py::isinstance(value, py::module_::import("numpy").attr("integer"));
}

inline std::string type_name(py::handle value) { return py::str(py::type::handle_of(value).attr("__name__")); }

// An integer past int64 becomes the nearest int64.
inline int64_t saturated_integer(py::handle number) {
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return overflow > 0 ? INT64_MAX : overflow < 0 ? INT64_MIN : value;
}

inline ops::Dims dims_of(py::handle sequence, int64_t factor = 1) {
  // PySequence_Fast would copy a subclass of tuple, such as torch.Size.
  const py::object items = PyTuple_Check(sequence.ptr())
                               ? py::reinterpret_borrow<py::object>(sequence)
                               : owned(PySequence_Fast(sequence.ptr(), "a shape or its strides must be a sequence"));
  ops::Dims dims;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.ptr()); ++i)
    dims.push_back(saturated_integer(PySequence_Fast_GET_ITEM(items.ptr(), i)) * factor);
  return dims;
}

inline py::tuple tuple_of(const ops::Dims& dims, int64_t divisor = 1) {
  py::tuple items(dims.size());
  for (int i = 0; i < dims.size(); ++i) PyTuple_SET_ITEM(items.ptr(), i, py::int_(dims[i] / divisor).release().ptr());
  return items;
}

}  // namespace mixprec::bindings

namespace pybind11::detail {

template <>
struct type_caster<mixprec::ops::Dims> {
  PYBIND11_TYPE_CASTER(mixprec::ops::Dims, const_name("tuple[int, ...]"));

  bool load(handle source, bool) { return value = mixprec::bindings::dims_of(source), true; }
  static handle cast(const mixprec::ops::Dims& dims, return_value_policy, handle) {
    return mixprec::bindings::tuple_of(dims).release();
  }
};

template <>
struct type_caster<mixprec::ops::BlockShape> {
  PYBIND11_TYPE_CASTER(mixprec::ops::BlockShape, const_name("tuple[int, int]"));

  bool load(handle source, bool) {
    const mixprec::ops::Dims sides = mixprec::bindings::dims_of(source);
    return sides.size() == 2 && (value = {sides[0], sides[1]}, true);
  }
};

// From a mixprec.Format.
template <>
struct type_caster<mixprec::ops::ValueFormat> {
  PYBIND11_TYPE_CASTER(mixprec::ops::ValueFormat, const_name("Format"));

  bool load(handle source, bool) {
    value = {{source.attr("exponent_bits").cast<int>(), source.attr("mantissa_bits").cast<int>(),
              source.attr("has_infinity").cast<bool>()},
             source.attr("has_nan").cast<bool>()};
    return true;
  }
};

// A device, -1 for the CPU, and a stream's handle.
template <>
struct type_caster<mixprec::cuda::Stream> {
  PYBIND11_TYPE_CASTER(mixprec::cuda::Stream, const_name("tuple[int, int]"));

  bool load(handle source, bool) {
    const auto [device, stream] = source.cast<std::pair<int, uintptr_t>>();
    value = {device, reinterpret_cast<CUstream_st*>(stream)};
    return true;
  }
  static handle cast(mixprec::cuda::Stream stream, return_value_policy, handle) {
    return make_tuple(stream.device, reinterpret_cast<uintptr_t>(stream.handle)).release();
  }
};

}  // namespace pybind11::detail
