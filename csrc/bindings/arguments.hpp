// Checks of plain arguments. Every message names the function, the argument, what came and what to pass.
#pragma once

#include <cfloat>
#include <span>

#include "bindings/casters.hpp"

namespace mixprec::bindings {

template <class T>
struct Named {
  const char* name;
  T value;
};

// What a caller passed for one parameter. Each method gives its value, or raises a TypeError or a ValueError.
struct Argument {
  std::string_view function, name;
  py::handle value;

  bool flag() const;
  py::int_ integer(const py::int_& low, const py::int_& high) const;
  // A real number in an interval. `ends` has its brackets: round for an end that is left out.
  double number(double low = -FLT_MAX, double high = FLT_MAX, std::string_view ends = "[]") const;
  py::object block() const;  // None, or a tuple of two ints.

  // These take a name, a dtype of any library or a Format, as `find_type` in mixprec/_core/formats.py does.
  std::optional<DType> find_dtype() const;
  DType dtype(std::span<const DType> allowed) const;
  std::optional<DType> optional_dtype(std::span<const DType> allowed) const;
  std::optional<ops::ValueFormat> find_unstored_format() const;  // A Format, or the name of one that has no dtype.
  ops::ValueFormat format() const;
  bool is_format() const;

  // A name, in any letter case.
  size_t index_among(std::span<const char* const> names) const;
  template <class T, size_t kCount>
  T choice(const Named<T> (&choices)[kCount]) const {
    std::array<const char*, kCount> names;
    std::ranges::transform(choices, names.begin(), &Named<T>::name);
    return choices[index_among(names)].value;
  }

  // Raises "function: name is <repr of the value>; pass <cure>". It is a ValueError if the value has the right type.
  [[noreturn]] void refuse(bool has_right_type, std::string_view cure) const;
  [[noreturn]] void refuse_type(std::string_view cure) const;  // For a value whose repr may be long.
};

// A DTypeList as an array, for `Argument::dtype`.
template <class List>
constexpr int kDTypesIn = 0;
template <DType... kTypes>
constexpr std::array kDTypesIn<DTypeList<kTypes...>>{kTypes...};

// A real number of any type, but not a bool.
bool is_number(py::handle value);

}  // namespace mixprec::bindings
