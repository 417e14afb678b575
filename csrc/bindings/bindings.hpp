// The parts of mixprec._native.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>

#include "bindings/gil.hpp"

namespace mixprec::bindings {

namespace py = pybind11;
using py::handle;

// Arguments are converted first, so the function itself must not touch Python objects.
using WithoutGil = py::call_guard<ReleasedGil>;

// A pointer, which is an integer in Python.
enum class Address : uintptr_t {};

template <class T = char>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// An attribute's name, for a lookup on a hot path. It is never released.
inline py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// For a plain class, so that no Python code runs.
inline bool is_instance(py::handle value, py::handle type) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

void bind_enums(py::module_& module);
void bind_arguments(py::module_& module);
void bind_arrays(py::module_& module);
void bind_views(py::module_& module);
void bind_keepalive(py::module_& module);
void bind_memory(py::module_& module);
void bind_cast(py::module_& module);
void bind_quantize(py::module_& module);
void bind_quantized(py::module_& module);
void bind_matmul(py::module_& module);
void bind_conv(py::module_& module);
void bind_linear(py::module_& module);
void bind_packed_weight(py::module_& module);
void bind_rowwise(py::module_& module);
void bind_reduce(py::module_& module);
void bind_stats(py::module_& module);
void bind_gradients(py::module_& module);
void bind_loss_scaler(py::module_& module);
void bind_adamw(py::module_& module);
void bind_torch_state(py::module_& module);
void bind_dlpack(py::module_& module);
void bind_testing(py::module_& module);
void bind_arch(py::module_& module);
void bind_cuda(py::module_& module);
void bind_plans(py::module_& module);
void bind_tuning(py::module_& module);

}  // namespace mixprec::bindings

template <>
struct pybind11::detail::type_caster<mixprec::bindings::Address> {
  PYBIND11_TYPE_CASTER(mixprec::bindings::Address, const_name("int"));

  bool load(handle source, bool convert) {
    make_caster<uintptr_t> number;
    if (!number.load(source, convert)) return false;
    value = mixprec::bindings::Address(cast_op<uintptr_t>(number));
    return true;
  }
};
