// Python's arrays as TensorViews. NumPy's are read and made here, and CuPy's are read. Adapters in Python do the rest.
#pragma once

#include "bindings/casters.hpp"
#include "bindings/hooks.hpp"

namespace mixprec::bindings {

const ops::ItemType& item_of(handle numpy_dtype);
inline handle numpy_dtype_of(const ops::ItemType& item) { return static_cast<PyObject*>(item.numpy_dtype); }

// A Library of mixprec/_core/arrays/library.py. It lives as long as the process.
struct Adapter : ops::Library {
  py::object self, allocate, stream;
  bool counts_strides_in_items, reuses_captured_memory;
};
const Adapter& adapter_of(py::handle library);
inline const Adapter& adapter_of(const ops::Library& library) { return static_cast<const Adapter&>(library); }
const Adapter& numpy_adapter();
const Adapter& device_array_adapter();

// Python's `View`: a TensorView that keeps its owner alive.
struct View : ops::TensorView {
  explicit View(ops::TensorView view)
      : TensorView(std::move(view)), keeper(py::reinterpret_borrow<py::object>(static_cast<PyObject*>(owner))) {}

  py::object keeper;
  bool is_recorded = false;  // Whether autograd is recording what is done with the array.
};

inline py::handle owner_of(const ops::TensorView& view) { return static_cast<PyObject*>(view.owner); }

// Raises a TypeError that names the function and the argument if the array cannot be used.
View view_of(std::string_view function, std::string_view name, py::handle array);
void require_gpu(std::string_view function, std::string_view name, int device);

// As OpContext::allocate.
View allocate(const Adapter& library, int device, const ops::Dims& shape, const ops::Dims* strides,
              const ops::ItemType& item, int64_t bytes);

// A NumPy array on the view's memory. On a GPU's memory it serves for index arithmetic, and must never be read.
py::object as_numpy(const ops::TensorView& view);

// Views that are too tangled to settle quickly count as sharing memory.
bool shares_memory(const ops::TensorView& a, const ops::TensorView& b);

}  // namespace mixprec::bindings
