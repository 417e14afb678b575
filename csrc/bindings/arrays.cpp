#include "bindings/arrays.hpp"

#include <pybind11/numpy.h>

#include <deque>

#include "bindings/lists.hpp"

namespace mixprec::bindings {
namespace {

using NumPyApi = py::detail::npy_api;
using ops::Dims;
using ops::ItemType;
using ops::TensorView;

// It is never destroyed, since its Python objects cannot be released after the interpreter has gone.
struct Registry {
  std::deque<Adapter> adapters;
  const Adapter *numpy = nullptr, *device_array = nullptr;
  PyTypeObject* view_type = nullptr;
  std::vector<int> usable_gpus;
  std::vector<const ItemType*> common_items;  // Found by the address of their NumPy dtype.
  py::dict items;                             // The address of the ItemType of each dtype that has been seen.
};
Registry* registry;

View numpy_view(py::handle array, bool may_write) {
  const auto* fields = py::detail::array_proxy(array.ptr());
  return View({fields->data, &item_of(fields->descr), Dims(fields->dimensions, fields->dimensions + fields->nd),
               Dims(fields->strides, fields->strides + fields->nd), ops::kCpu,
               may_write && (fields->flags & NumPyApi::NPY_ARRAY_WRITEABLE_), registry->numpy, array.ptr()});
}

bool is_plain_numpy(py::handle array) {
  return Py_TYPE(array.ptr()) == NumPyApi::get().PyArray_Type_ &&
         py::detail::array_descriptor_proxy(py::detail::array_proxy(array.ptr())->descr)->byteorder != '>';
}

// Allocates if `data` is null.
py::object numpy_array(const ItemType& item, const Dims& shape, const Dims* strides, char* data, bool writable) {
  const NumPyApi& api = NumPyApi::get();
  return owned(api.PyArray_NewFromDescr_(api.PyArray_Type_, numpy_dtype_of(item).inc_ref().ptr(), shape.size(),
                                         shape.begin(), strides ? strides->begin() : nullptr, data,
                                         data && writable ? NumPyApi::NPY_ARRAY_WRITEABLE_ : 0, nullptr));
}

// From an adapter's `Description`.
View described_view(py::handle description) {
  const auto field = [&](int index) { return py::handle(PyTuple_GET_ITEM(description.ptr(), index)); };
  const Adapter& library = adapter_of(field(0));
  const ItemType& item = item_of(field(5));
  View view({pointer(field(2).cast<Address>()), &item, dims_of(field(3)),
             dims_of(field(4), library.counts_strides_in_items ? item.bytes : 1), field(6).cast<int>(),
             field(7).ptr() == Py_True, &library, field(1).ptr()});
  view.is_recorded = field(8).ptr() == Py_True;
  return view;
}

// A block-scaled product reads four arrays, and a Description of each would add a tenth to its host time.
View cupy_view(py::handle array) {
  static const py::handle data = interned("data"), ptr = interned("ptr"), device_id = interned("device_id"),
                          dtype = interned("dtype"), shape = interned("shape"), strides = interned("strides");
  const py::object memory = attribute(array, data);
  return View({static_cast<char*>(PyLong_AsVoidPtr(attribute(memory, ptr).ptr())), &item_of(attribute(array, dtype)),
               dims_of(attribute(array, shape)), dims_of(attribute(array, strides)),
               int(saturated_integer(attribute(memory, device_id))), true, &adapter_of(hooks().cupy), array.ptr()});
}

View adapted_view(py::handle array) {
  PyObject* const known = PyDict_GetItem(hooks().adapters.ptr(), py::type::handle_of(array).ptr());
  const py::object adapter = known ? py::reinterpret_borrow<py::object>(known) : called(hooks().adapter_for, array);
  if (adapter.is(hooks().cupy)) return cupy_view(array);
  const py::object found = called(adapter, array);
  return PyTuple_CheckExact(found.ptr()) ? described_view(found) : found.cast<const View&>();
}

View python_view_of(std::string_view function, std::string_view name, py::handle array) {
  View view = view_of(function, name, array);
  require_gpu(function, name, view.device);
  return view;
}

void set_own_libraries(py::handle numpy, py::handle device_array) {
  registry->numpy = &adapter_of(numpy);
  registry->device_array = &adapter_of(device_array);
}

void bind_view(py::module_& module) {
  using namespace py::literals;
  py::class_<View> view(module, "View");
  view.def(py::init([](py::handle library, py::handle owner, Address data, Dims shape, Dims strides, py::handle dtype,
                       int device, bool writable) {
             return View(
                 {pointer(data), &item_of(dtype), shape, strides, device, writable, &adapter_of(library), owner.ptr()});
           }),
           "library"_a, "owner"_a, "pointer"_a, "shape"_a, "strides"_a, "dtype"_a, "device"_a, "writable"_a = true);
  const auto property = [&](const char* name, py::object (*get)(const View&)) {
    view.def_property_readonly(name, get);
  };
#define MIXPREC_PROPERTY(name, value) property(name, [](const View& v) -> py::object { return py::cast(value); })
  MIXPREC_PROPERTY("pointer", reinterpret_cast<uintptr_t>(v.data));
  MIXPREC_PROPERTY("shape", v.shape);
  MIXPREC_PROPERTY("strides", v.strides);
  MIXPREC_PROPERTY("device", v.device);
  MIXPREC_PROPERTY("writable", v.writable);
  MIXPREC_PROPERTY("is_recorded", v.is_recorded);
  MIXPREC_PROPERTY("size", v.size());
  MIXPREC_PROPERTY("span", std::pair(v.span().low, v.span().high));
  MIXPREC_PROPERTY("is_contiguous", v.is_contiguous());
  MIXPREC_PROPERTY("is_aligned", v.is_aligned());
#undef MIXPREC_PROPERTY
  property("library", [](const View& v) { return adapter_of(*v.library).self; });
  property("owner", [](const View& v) { return v.keeper; });
  property("dtype", [](const View& v) { return py::reinterpret_borrow<py::object>(numpy_dtype_of(*v.item)); });
  property("element_strides", [](const View& v) -> py::object { return tuple_of(v.strides, v.item_bytes()); });
  property("stream", [](const View& v) -> py::object {
    return py::make_tuple(v.device, called(adapter_of(*v.library).stream, py::int_(v.device)));
  });
  view.def(
      "restrided",
      [](const View& v, Dims shape, Dims strides, int64_t offset) { return View(v.restrided(shape, strides, offset)); },
      "shape"_a, "strides"_a, "offset"_a = 0);
  view.def("transposed", [](const View& v) { return View(v.transposed()); });
  view.def("permuted", [](const View& v, const Dims& order) { return View(v.permuted(order)); });
  view.def("as_numpy", [](const View& v) { return as_numpy(v); });
  view.def("as_array", [](py::handle self) { return called(self.attr("library").attr("wrap"), self); });
  view.def("__reduce__", [](py::handle) {
    throw ops::TypeError(
        "this mixprec object holds an address, which a copy or a pickle cannot follow; save its values");
  });
}

}  // namespace

const ItemType& item_of(py::handle dtype) {
  for (const ItemType* item : registry->common_items)
    if (item->numpy_dtype == dtype.ptr()) return *item;
  if (registry->items.contains(dtype)) return *reinterpret_cast<ItemType*>(registry->items[dtype].cast<uintptr_t>());
  const ItemType& item = ops::item_type(std::string(py::str(dtype)), dtype.cast<py::dtype>().itemsize());
  if (!item.numpy_dtype) item.numpy_dtype = dtype.inc_ref().ptr();
  registry->items[dtype] = reinterpret_cast<uintptr_t>(&item);
  return item;
}

const Adapter& numpy_adapter() { return *registry->numpy; }
const Adapter& device_array_adapter() { return *registry->device_array; }

const Adapter& adapter_of(py::handle library) {
  for (const Adapter& adapter : registry->adapters)
    if (adapter.self.is(library)) return adapter;
  return registry->adapters.emplace_back(Adapter{{library.attr("name").cast<std::string>()},
                                                 py::reinterpret_borrow<py::object>(library),
                                                 library.attr("allocate"),
                                                 library.attr("stream"),
                                                 library.attr("counts_strides_in_items").cast<bool>(),
                                                 library.attr("reuses_captured_memory").cast<bool>()});
}

View view_of(std::string_view function, std::string_view name, py::handle array) {
  if (is_plain_numpy(array)) return numpy_view(array, true);
  if (Py_TYPE(array.ptr()) == registry->view_type) return array.cast<const View&>();
  if (is_listed(array)) return listed_numbers(function, name, array);
  try {
    return adapted_view(array);
  } catch (const py::error_already_set& error) {
    if (!error.matches(hooks().unusable_array)) throw;
    throw ops::TypeError(ops::concat(function, ": ", name, " ", std::string(py::str(error.value()))));
  }
}

void require_gpu(std::string_view function, std::string_view name, int device) {
  if (device == ops::kCpu || std::ranges::count(registry->usable_gpus, device)) return;
  called(hooks().require_gpu, py::str(function), py::str(name), py::int_(device));
  registry->usable_gpus.push_back(device);
}

View allocate(const Adapter& library, int device, const Dims& shape, const Dims* strides, const ItemType& item,
              int64_t bytes) {
  if (&library == registry->numpy) {
    const View whole =
        numpy_view(numpy_array(item, strides ? Dims{bytes / item.bytes} : shape, nullptr, nullptr, true), true);
    return strides ? numpy_view(as_numpy(whole.restrided(shape, *strides)), true) : whole;
  }
  const int64_t unit = library.counts_strides_in_items ? item.bytes : 1;
  const py::object made =
      called(library.allocate, tuple_of(shape), strides ? py::object(tuple_of(*strides, unit)) : py::none(),
             numpy_dtype_of(item), py::int_(bytes), py::int_(device));
  return View({pointer(py::handle(PyTuple_GET_ITEM(made.ptr(), 1)).cast<Address>()), &item, shape,
               strides ? *strides : ops::contiguous_strides(shape, item.bytes), device, true, &library,
               PyTuple_GET_ITEM(made.ptr(), 0)});
}

py::object as_numpy(const TensorView& view) {
  char* const data = view.data ? view.data : pointer(Address(256));  // Given null, NumPy would allocate.
  py::object array = numpy_array(*view.item, view.shape, &view.strides, data, view.writable);
  if (NumPyApi::get().PyArray_SetBaseObject_(array.ptr(), owner_of(view).inc_ref().ptr()) < 0)
    throw py::error_already_set();
  return array;
}

bool shares_memory(const TensorView& a, const TensorView& b) {
  constexpr int kMostWork = 100'000;
  const py::module_ numpy = py::module_::import("numpy");
  try {
    return called(numpy.attr("shares_memory"), as_numpy(a), as_numpy(b), py::int_(kMostWork)).cast<bool>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(numpy.attr("exceptions").attr("TooHardError"))) throw;
    return true;
  }
}

void bind_arrays(py::module_& module) {
  registry = new Registry;
  py::module_::import("ml_dtypes");  // It gives NumPy the names of bf16 and fp8.
  std::vector common{&ops::kInt32Item, &ops::kInt64Item, &ops::kByteItem, &ops::kBoolItem};
  for (const DTypeTraits& traits : kDTypeTraits) common.insert(common.begin(), &ops::item_type(traits.dtype));
  for (const ItemType* item : common) item_of(py::dtype(item->name));
  registry->common_items = common;

  bind_view(module);
  registry->view_type = reinterpret_cast<PyTypeObject*>(py::type::of<View>().ptr());
  module.def("set_own_libraries", set_own_libraries);
  module.def("view_of", python_view_of);
  module.def("numpy_view", [](const py::array& array, bool may_write) { return numpy_view(array, may_write); });
  module.def("contiguous_strides", ops::contiguous_strides);
}

}  // namespace mixprec::bindings
