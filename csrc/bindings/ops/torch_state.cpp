// The state of mixprec.torch.AdamW is a dict of tensors for each parameter. Anyone may replace a tensor or its memory
// between two steps, and kernels get bare addresses, so each step checks them all. The PyTorch adapter would take three
// times as long to describe them, which is why this file asks the tensors directly.
#include "bindings/ops/tensor_list.hpp"

namespace mixprec::bindings {
namespace {

bool equals_shape(py::handle size, const ops::Dims& shape) {
  if (!PyTuple_Check(size.ptr()) || PyTuple_GET_SIZE(size.ptr()) != shape.size()) return false;
  for (int axis = 0; axis < shape.size(); ++axis)
    if (saturated_integer(PyTuple_GET_ITEM(size.ptr(), axis)) != shape[axis]) return false;
  return true;
}

// Returns None unless the tensor is contiguous and has this dtype, shape and device. `tensor_type` is torch.Tensor.
py::object address_if_fits(PyObject* tensor, py::handle tensor_type, py::handle dtype, const ops::Dims& shape,
                           int device) {
  static PyObject* const kDtype = PyUnicode_InternFromString("dtype");
  static PyObject* const kShape = PyUnicode_InternFromString("shape");
  static PyObject* const kGetDevice = PyUnicode_InternFromString("get_device");
  static PyObject* const kIsContiguous = PyUnicode_InternFromString("is_contiguous");
  static PyObject* const kDataPtr = PyUnicode_InternFromString("data_ptr");
  const auto attribute = [&](PyObject* name) { return owned(PyObject_GetAttr(tensor, name)); };
  const auto result_of = [&](PyObject* method) { return owned(PyObject_CallMethodNoArgs(tensor, method)); };

  const bool fits = tensor && PyObject_TypeCheck(tensor, reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) &&
                    attribute(kDtype).is(dtype) && equals_shape(attribute(kShape), shape) &&
                    saturated_integer(result_of(kGetDevice)) == device &&
                    (shape.empty() || result_of(kIsContiguous).ptr() == Py_True);
  if (!fits) return py::none();
  // A meta tensor has no memory, and nor has a tensor whose storage was resized to 0 to offload it.
  py::object address = result_of(kDataPtr);
  return saturated_integer(address) || shape.product() == 0 ? address : py::none();
}

// `dtypes` has the step count first, and then the arrays that have the shape of the list's weights at `index`.
py::object torch_state_addresses(const OpenList& list, size_t index, const py::dict& state, const py::dict& dtypes,
                                 py::handle tensor_type) {
  const ops::TensorView& weights = list.weights.views.at(index);
  const ops::Dims no_axes;
  py::list addresses(dtypes.size());
  size_t count = 0;
  for (const auto [name, dtype] : dtypes) {
    const auto tensor = py::reinterpret_borrow<py::object>(PyDict_GetItem(state.ptr(), name.ptr()));
    py::object address =
        address_if_fits(tensor.ptr(), tensor_type, dtype, count ? weights.shape : no_axes, weights.device);
    if (address.is_none()) return address;
    PyList_SET_ITEM(addresses.ptr(), count++, address.release().ptr());
  }
  return addresses;
}

}  // namespace

void bind_torch_state(py::module_& module) { module.def("torch_state_addresses", torch_state_addresses); }

}  // namespace mixprec::bindings
