// The parts of mixprec._native. Pointers and streams cross as integers; the Python layer has checked them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>

#include "bindings/gil.hpp"

namespace mixprec::bindings {

namespace py = pybind11;

// Arguments are converted first, so the function itself must not touch Python objects.
using WithoutGil = py::call_guard<ReleasedGil>;

// An integer in Python. It has a type of its own so that a Recording can find it among a launch's arguments.
enum class Address : uintptr_t {};

template <class T = char>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

void bind_operations(py::module_& module);
void bind_islands(py::module_& module);
void bind_training(py::module_& module);
void bind_diagnosis(py::module_& module);
void bind_dlpack(py::module_& module);
void bind_repeats(py::module_& module);
void bind_arch(py::module_& module);
void bind_cuda(py::module_& module);
void bind_plans(py::module_& module);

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
