#include "bindings/arguments.hpp"

#include <cmath>
#include <cstdio>

#include "bindings/hooks.hpp"

namespace mixprec::bindings {
namespace {

using ops::concat;

// As in "'a', 'b' or 'c'".
std::string listing(std::span<const char* const> names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i)
    text += concat(i == 0 ? "" : i + 1 < names.size() ? ", " : " or ", "'", names[i], "'");
  return text;
}

// It is NaN for an integer or a fraction past float64.
double to_double(py::handle number) {
  if (PyFloat_CheckExact(number.ptr())) return PyFloat_AS_DOUBLE(number.ptr());
  try {
    return called(reinterpret_cast<PyObject*>(&PyFloat_Type), number).cast<double>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_OverflowError)) throw;
    return NAN;
  }
}

}  // namespace

bool is_number(py::handle value) {
  if (PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr())) return !PyBool_Check(value.ptr());
  return called(py::module_::import("numbers").attr("Real").attr("__instancecheck__"), value).cast<bool>();
}

void Argument::refuse(bool has_right_type, std::string_view cure) const {
  const std::string message = concat(function, ": ", name, " is ", std::string(py::repr(value)), "; pass ", cure);
  if (has_right_type) throw ops::ValueError(message);
  throw ops::TypeError(message);
}

void Argument::refuse_type(std::string_view cure) const {
  throw ops::TypeError(concat(function, ": ", name, " has type ", type_name(value), "; pass ", cure));
}

bool Argument::flag() const {
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  if (!py::isinstance(value, py::module_::import("numpy").attr("bool_"))) refuse(false, "True or False");
  return value.cast<bool>();
}

py::int_ Argument::integer(const py::int_& low, const py::int_& high) const {
  const auto cure = [&] {
    return concat("an integer from ", std::string(py::str(low)), " to ", std::string(py::str(high)));
  };
  if (!is_integer(value)) refuse(false, cure());
  const py::int_ exact = owned(PyNumber_Index(value.ptr()));
  if (exact < low || exact > high) Argument{function, name, exact}.refuse(true, cure());
  return exact;
}

double Argument::number(double low, double high, std::string_view ends) const {
  const bool is_real = is_number(value);
  const double real = is_real ? to_double(value) : NAN;
  if ((ends[0] == '[' ? real >= low : real > low) && (ends[1] == ']' ? real <= high : real < high)) return real;
  char cure[64];
  std::snprintf(cure, sizeof cure, "a finite number in %c%.3g, %.3g%c", ends[0], low, high, ends[1]);
  if (!is_real && py::hasattr(value, "shape")) refuse_type(cure);
  refuse(is_real, cure);
}

py::object Argument::block() const {
  if (value.is_none()) return py::none();
  PyObject* const sides = value.ptr();
  const bool is_pair = (PyTuple_Check(sides) || PyList_Check(sides)) && PySequence_Fast_GET_SIZE(sides) == 2;
  const std::span items(is_pair ? PySequence_Fast_ITEMS(sides) : nullptr, is_pair ? 2 : 0);
  const bool has_integers = is_pair && std::ranges::all_of(items, is_integer);
  const auto is_side = [](py::handle side) {
    const int64_t length = saturated_integer(side);
    return length > 0 || length == ops::BlockShape::kWholeAxis;
  };
  if (!has_integers || !std::ranges::all_of(items, is_side))
    refuse(has_integers, "None or (rows, columns), such as (1, 128) or (128, 128), with -1 for a whole axis");
  return py::make_tuple(owned(PyNumber_Index(items[0])), owned(PyNumber_Index(items[1])));
}

std::optional<DType> Argument::find_dtype() const {
  // Python's search takes longer than a small kernel's launch, so each spelling that it has found is remembered.
  static PyObject* const known = PyDict_New();
  if (PyObject* const code = is_format() ? nullptr : PyDict_GetItemWithError(known, value.ptr()))
    return DType(PyLong_AsLong(code));
  PyErr_Clear();  // The value may be unhashable.
  const py::object type = called(hooks().find_type, value);
  if (type.is_none()) return std::nullopt;
  const auto dtype = type.attr("code").cast<DType>();
  if (!is_format() && PyDict_SetItem(known, value.ptr(), py::int_(int(dtype)).ptr()) < 0) PyErr_Clear();
  return dtype;
}

DType Argument::dtype(std::span<const DType> allowed) const {
  const std::optional<DType> found = find_dtype();
  if (found && std::ranges::count(allowed, *found)) return *found;
  std::vector<const char*> names;
  for (const DType each : allowed) names.push_back(ops::name_of(each));
  refuse(found || PyUnicode_Check(value.ptr()) || is_format(), listing(names) + ", or the dtype");
}

std::optional<DType> Argument::optional_dtype(std::span<const DType> allowed) const {
  return value.is_none() ? std::nullopt : std::optional(dtype(allowed));
}

bool Argument::is_format() const { return is_instance(value, hooks().format_class); }

std::optional<ops::ValueFormat> Argument::find_unstored_format() const {
  if (is_format()) return value.cast<ops::ValueFormat>();
  if (find_dtype()) return std::nullopt;
  return called(hooks().find_unstored_format, value).cast<std::optional<ops::ValueFormat>>();
}

ops::ValueFormat Argument::format() const {
  const std::optional<ops::ValueFormat> found = find_unstored_format();
  return found ? *found : ops::ValueFormat(format_of(dtype(kDTypesIn<CastTargets>)));
}

size_t Argument::index_among(std::span<const char* const> names) const {
  const auto index_of = [&](py::handle text) {
    const auto matches = [&](const char* each) { return PyUnicode_CompareWithASCIIString(text.ptr(), each) == 0; };
    return size_t(std::ranges::find_if(names, matches) - names.begin());
  };
  const bool is_text = PyUnicode_Check(value.ptr());
  size_t index = is_text ? index_of(value) : names.size();
  if (is_text && index == names.size()) index = index_of(py::str(called(value.attr("lower"))));
  if (index == names.size()) refuse(is_text, listing(names));
  return index;
}

// The stateful classes check their own arguments with these.
void bind_arguments(py::module_& module) {
  using namespace py::literals;
  using Text = std::string_view;
  module.def("is_integer", is_integer);
  module.def("is_number", is_number);
  module.def("flag", [](Text function, Text name, py::handle value) { return Argument{function, name, value}.flag(); });
  module.def("integer", [](Text function, Text name, py::handle value, const py::int_& low, const py::int_& high) {
    return Argument{function, name, value}.integer(low, high);
  });
  module.def(
      "number",
      [](Text function, Text name, py::handle value, double low, double high, Text ends) {
        return Argument{function, name, value}.number(low, high, ends);
      },
      "function"_a, "name"_a, "value"_a, "low"_a = -FLT_MAX, "high"_a = FLT_MAX, "ends"_a = "[]");
  module.def("choice", [](Text function, Text name, py::handle value, const py::dict& choices) -> py::object {
    std::vector<const char*> names;
    for (const auto [key, _] : choices) names.push_back(PyUnicode_AsUTF8(key.ptr()));
    return choices[names[Argument{function, name, value}.index_among(names)]];
  });
  module.def("checked_block",
             [](Text function, py::handle block) { return Argument{function, "block", block}.block(); });
  module.def("named_type", [](Text function, Text name, py::handle value, const std::vector<DType>& allowed) {
    return Argument{function, name, value}.dtype(allowed);
  });
}

}  // namespace mixprec::bindings
