// Python's numbers, and nested lists of them, as arrays on the host.
#pragma once

#include "bindings/arrays.hpp"

namespace mixprec::bindings {

bool is_listed(py::handle value);  // Whether it is a Python number, a list, a tuple or a range.

// Both raise a TypeError that names the function and the argument.
View listed_numbers(std::string_view function, std::string_view name, py::handle value);  // They become float64.
View listed_integers(std::string_view function, std::string_view name, py::handle value);

}  // namespace mixprec::bindings
