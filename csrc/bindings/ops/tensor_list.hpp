// Lists of arrays, from Python.
#pragma once

#include "bindings/call.hpp"
#include "ops/optim/multi_tensor.hpp"

namespace mixprec::bindings {

// The arrays, and a function from an index to that array's label.
using LabelledArrays = std::pair<py::list, py::object>;

// The call runs where the first array of its first list is. That list must not be empty.
inline ops::ListArgument list_input(Call& call, const LabelledArrays& labelled) {
  const auto& [arrays, label] = labelled;
  ops::ListArgument list{{}, [label = label](size_t i) { return called(label, py::int_(i)).cast<std::string>(); }};
  list.views.reserve(arrays.size());
  for (const py::handle array : arrays)
    list.views.push_back(call.listed_input(array, [&] { return list.label(list.views.size()); }));
  return list;
}

// Python's `TensorList`: the gradients on one device, with their weights if they are to be updated. It keeps its call
// open, because Python may have to reduce the norm over devices and ranks between the two passes of a step.
struct OpenList {
  explicit OpenList(std::string name) : function(std::move(name)), call(function) {}

  const std::string function;
  Call call;
  ops::ListArgument weights, gradients;
  std::optional<ops::StagedList> staged;
};

}  // namespace mixprec::bindings
