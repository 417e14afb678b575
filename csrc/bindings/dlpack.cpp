// DLPack capsules, in and out, and what the CUDA Array Interface needs. The structures follow the DLPack 1.x ABI.
#include "bindings/dlpack.hpp"

#include <pybind11/numpy.h>

#include <memory>
#include <span>

#include "bindings/arguments.hpp"
#include "bindings/views.hpp"
#include "cuda/runtime/context.hpp"

namespace mixprec::bindings {
namespace {

struct Unversioned {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";
  DLTensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";
  uint32_t major = 1, minor = 1;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DLTensor tensor;
};

struct ExchangeTable {
  uint32_t major, minor;
  void *older_table, *allocate, *managed_from_array, *array_from_managed;
  int (*describe)(void* array, DLTensor* tensor);
};

constexpr int kCpuDevice = 1, kCudaDevice = 2, kPinnedDevice = 3, kManagedDevice = 13;
constexpr int64_t kNoStream = -1, kLegacyStream = 1;
constexpr uint64_t kReadOnly = 1, kCopied = 2;

struct DLType {
  uint8_t code;
  const ops::ItemType* item;
};

// The dtypes that can move between libraries and devices, with DLPack's code for each.
std::vector<DLType> list_dl_types() {
  const std::pair<uint8_t, std::vector<const char*>> names_by_code[] = {{2, {"float32", "float16", "float64"}},
                                                                        {4, {"bfloat16"}},
                                                                        {1, {"uint8", "uint16", "uint32", "uint64"}},
                                                                        {0, {"int8", "int16", "int32", "int64"}},
                                                                        {5, {"complex64", "complex128"}},
                                                                        {6, {"bool"}},
                                                                        {10, {"float8_e4m3fn"}},
                                                                        {12, {"float8_e5m2"}},
                                                                        {14, {"float8_e8m0fnu"}}};
  std::vector<DLType> types;
  for (const auto& [code, names] : names_by_code)
    for (const char* name : names) types.push_back({code, &item_of(py::dtype(name))});
  return types;
}
std::span<const DLType> dl_types;

// The view borrows `owner`. Its item is null if mixprec does not know the type.
ops::TensorView view_of_tensor(const DLTensor& t, const Adapter& library, int device, handle owner) {
  const auto type = std::ranges::find_if(
      dl_types, [&](const DLType& each) { return each.code == t.type_code && 8 * each.item->bytes == t.bits; });
  const ops::Dims shape(t.shape, t.shape + t.ndim);
  ops::Dims strides = t.strides ? ops::Dims(t.strides, t.strides + t.ndim) : ops::contiguous_strides(shape, 1);
  for (int64_t& stride : strides) stride *= t.bits / 8;
  const ops::ItemType* const item = type != dl_types.end() && t.lanes == 1 ? type->item : nullptr;
  return {t.data + t.byte_offset, item, shape, strides, device, true, &library, owner.ptr()};
}

struct Exported {
  ops::Dims shape, strides;
  py::object owner;
};

template <class Managed>
py::capsule wrap(DLTensor tensor, std::unique_ptr<Exported> exported, [[maybe_unused]] uint64_t flags) {
  auto* managed = new Managed{};
  managed->tensor = tensor;
  managed->context = exported.release();
  if constexpr (std::is_same_v<Managed, Versioned>) managed->flags = flags;
  // Consumers may let go on any thread, and as late as after the interpreter has gone.
  managed->deleter = [](Managed* self) {
    if (!Py_IsInitialized()) return;
    const std::unique_ptr<Exported> exported(static_cast<Exported*>(self->context));
    sleeping_at_shutdown([owner = exported->owner.release().ptr()] {
      const PyGILState_STATE gil = PyGILState_Ensure();
      Py_DECREF(owner);
      PyGILState_Release(gil);
    });
    delete self;
  };
  return py::capsule(
      managed, Managed::kName, +[](PyObject* capsule) {
        if (!PyCapsule_IsValid(capsule, Managed::kName)) return;  // A consumer has taken it.
        auto* self = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
        self->deleter(self);
      });
}

// The capsule shows the view's items as `dtype`.
py::capsule export_dlpack(const View& view, handle dtype, bool versioned, bool copied) {
  const auto type = std::ranges::find(dl_types, &item_of(dtype), &DLType::item);
  if (type == dl_types.end()) throw py::buffer_error(ops::concat("DLPack has no code for ", item_of(dtype)));
  auto exported = std::make_unique<Exported>(Exported{view.shape, view.strides, view.keeper});
  for (int64_t& stride : exported->strides) stride /= view.item_bytes();
  const bool on_gpu = view.device != ops::kCpu, writable = view.writable;
  const DLTensor tensor{.data = view.data,
                        .device_type = on_gpu ? kCudaDevice : kCpuDevice,
                        .device_id = on_gpu ? view.device : 0,
                        .ndim = view.ndim(),
                        .type_code = type->code,
                        .bits = uint8_t(8 * view.item_bytes()),
                        .lanes = 1,
                        .shape = exported->shape.begin(),
                        .strides = exported->strides.begin()};
  const uint64_t flags = (writable ? 0 : kReadOnly) | (copied ? kCopied : 0);
  return (versioned ? wrap<Versioned> : wrap<Unversioned>)(tensor, std::move(exported), flags);
}

template <class... Parts>
[[noreturn]] void refuse_producer(const Parts&... parts) {
  py::set_error(hooks().unusable_array, ops::concat(parts...).c_str());
  throw py::error_already_set();
}

// The consumer's stream, or nothing if it needs no ordering with the legacy stream.
std::optional<cuda::Stream> waiting_stream(handle stream, int device) {
  if (stream.is_none()) return std::nullopt;
  if (!is_integer(stream))
    throw ops::TypeError(
        ops::concat("DeviceArray: stream is a ", type_name(stream), "; pass the stream's handle as an integer"));
  const int64_t code = saturated_integer(stream);
  if (code == kNoStream || code == kLegacyStream) return std::nullopt;
  if (code <= 0)
    throw ops::ValueError(ops::concat("DeviceArray: stream is ", code,
                                      ", which DLPack forbids; pass a stream's handle, 1 for the legacy "
                                      "default stream, 2 for the per-thread one, or -1 for no ordering"));
  return cuda::Stream{device, pointer<CUstream_st>(Address(code))};
}

// DeviceArray.__dlpack__.
py::capsule export_device_array(View view, handle stream, std::optional<ops::Dims> max_version,
                                std::optional<ops::Dims> dl_device, std::optional<bool> copy) {
  const cuda::Stream own{view.device, nullptr};
  const std::optional<cuda::Stream> waiting = waiting_stream(stream, view.device);
  const bool to_host = dl_device == ops::Dims{kCpuDevice, 0}, versioned = max_version && (*max_version)[0] >= 1;
  if (dl_device && !to_host && *dl_device != ops::Dims{kCudaDevice, view.device})
    throw py::buffer_error(
        ops::concat("DeviceArray: dl_device is ", *dl_device, "; pass its own GPU or the CPU, or use to_device"));
  const bool copied = copy == true || to_host || !view.is_aligned();  // DLPack's strides count whole elements.
  if (copied && copy == false)
    throw py::buffer_error(ops::concat("DeviceArray: copy is False, but this array must be copied ",
                                       to_host ? "to reach the CPU" : "since its elements are not aligned",
                                       "; pass copy=None"));
  if (copied) {
    if (waiting) join_streams(*waiting, own);  // The copy takes its place in the consumer's stream.
    view = to_host ? moved(view, numpy_adapter(), ops::kCpu) : cloned(view, view.shape);
  }
  if (!view.writable && !versioned)
    throw py::buffer_error("DeviceArray: this array is read-only; pass max_version=(1, 0) or copy=True");
  if (waiting && !to_host) join_streams(own, *waiting);
  return export_dlpack(view, numpy_dtype_of(*view.item), versioned, copied);
}

template <class Managed>
View unwrap(py::capsule capsule, const Adapter& library, int device) {
  auto* managed = capsule.get_pointer<Managed>();
  bool writable = false;  // An unversioned capsule cannot say that it is read-only, and JAX's are.
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1)
      throw py::buffer_error("DLPack " + std::to_string(managed->major) + " is newer than mixprec reads");
    // What is written to the producer's copy never reaches its array.
    writable = !(managed->flags & (kReadOnly | kCopied));
  }
  capsule.set_name(Managed::kUsedName);
  const py::capsule owner(
      managed, +[](void* self) {
        if (auto* taken = static_cast<Managed*>(self); taken->deleter) taken->deleter(taken);
      });
  const DLTensor& t = managed->tensor;
  View view(view_of_tensor(t, library, device, owner));
  if (!view.item)
    refuse_producer("has the DLPack type (code, bits, lanes) = ", ops::Dims{t.type_code, t.bits, t.lanes},
                    "; convert it to float32");
  view.writable = writable;
  return view;
}

py::object request_capsule(handle producer, py::object stream) {
  const py::object method = producer.attr("__dlpack__");
  py::dict options(py::arg("stream") = stream, py::arg("max_version") = py::make_tuple(1, 1));
  const auto request = [&] {
    PyObject* capsule;
    sleeping_at_shutdown([&] { capsule = PyObject_VectorcallDict(method.ptr(), nullptr, 0, options.ptr()); });
    return capsule;
  };
  if (PyObject* const capsule = request(); capsule || !PyErr_ExceptionMatches(PyExc_TypeError)) return owned(capsule);
  PyErr_Clear();  // This is the protocol's way to meet a producer from before version 1.
  options = py::dict(py::arg("stream") = stream);
  return owned(request());
}

// A view of any producer's array. On a GPU it is ready for the legacy stream.
View import_dlpack(handle producer) {
  if (!py::hasattr(producer, "__dlpack_device__"))
    refuse_producer("is a ", type_name(producer), ", which has no memory yet; pass an array, outside any tracing");
  const auto [kind, number] = called(producer.attr("__dlpack_device__")).cast<std::pair<int, py::object>>();
  const bool on_host = kind == kCpuDevice || kind == kPinnedDevice;
  if (!on_host && kind != kCudaDevice && kind != kManagedDevice)
    refuse_producer("is on DLPack device type ", kind, "; move it to the CPU or a CUDA GPU");
  const py::object capsule = request_capsule(producer, on_host ? py::object(py::none()) : py::int_(kLegacyStream));
  const Adapter& adapter = on_host ? numpy_adapter() : device_array_adapter();
  const int device = on_host ? ops::kCpu : number.cast<int>();
  if (PyCapsule_IsValid(capsule.ptr(), Versioned::kName)) return unwrap<Versioned>(capsule, adapter, device);
  if (PyCapsule_IsValid(capsule.ptr(), Unversioned::kName)) return unwrap<Unversioned>(capsule, adapter, device);
  throw py::buffer_error("__dlpack__ did not return an unused DLPack capsule");
}

}  // namespace

ExchangeReader::ExchangeReader(py::handle library, const py::capsule& capsule) : library_(adapter_of(library)) {
  const auto* table = capsule.get_pointer<ExchangeTable>();
  while (table && table->major != 1) table = static_cast<ExchangeTable*>(table->older_table);
  if (!table) throw py::buffer_error(library_.name + " has a newer DLPack than mixprec reads");
  describe_ = table->describe;
}

std::optional<View> ExchangeReader::view_of(py::handle array) const {
  DLTensor t;
  if (describe_(array.ptr(), &t) != 0) return PyErr_Clear(), std::nullopt;
  View view(view_of_tensor(t, library_, t.device_type == kCpuDevice ? ops::kCpu : t.device_id, array));
  // A view of freed storage has only its offset for an address, and the adapter can tell whether a low one is that.
  const bool has_memory = reinterpret_cast<uintptr_t>(t.data) >> 40;
  if (!view.item || !has_memory || (t.device_type != kCpuDevice && t.device_type != kCudaDevice)) return std::nullopt;
  return view;
}

bool is_movable(const ops::ItemType& item) { return std::ranges::count(dl_types, &item, &DLType::item); }

void bind_dlpack(py::module_& module) {
  dl_types = *new std::vector(list_dl_types());  // A daemon thread may read it while the process exits.
  py::set dtypes;
  for (const DLType& type : dl_types) dtypes.add(numpy_dtype_of(*type.item));
  module.attr("MOVABLE_DTYPES") = py::frozenset(dtypes);
  module.def("export_dlpack", export_dlpack);
  module.attr("DLPACK_CUDA") = kCudaDevice;
  module.def("export_device_array", export_device_array);
  module.def("import_dlpack", import_dlpack);
#ifdef MIXPREC_WITH_CUDA
  module.def("device_of", [](Address address) { return cuda::device_of(pointer(address)); }, WithoutGil());
#endif
}

}  // namespace mixprec::bindings
