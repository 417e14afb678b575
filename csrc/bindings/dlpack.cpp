// DLPack capsules, in and out, and what the CUDA Array Interface needs. The structures follow the DLPack 1.x ABI.
#include "bindings/dlpack.hpp"

#include <memory>
#include <optional>

#include "bindings/bindings.hpp"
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

constexpr int kCpuDevice = 1, kCudaDevice = 2;
constexpr uint8_t kUnsigned = 1, kFloat = 2, kBfloat = 4;
constexpr uint64_t kReadOnly = 1, kCopied = 2;

using Pair = std::pair<int, int>;

struct Exported {
  std::vector<int64_t> shape, strides;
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

py::capsule export_dlpack(py::object owner, Address data, Pair device, Pair type, std::vector<int64_t> shape,
                          std::vector<int64_t> strides, bool writable, bool copied, bool versioned) {
  auto exported = std::make_unique<Exported>(Exported{std::move(shape), std::move(strides), std::move(owner)});
  const DLTensor tensor{pointer(data),
                        device.first,
                        device.second,
                        int32_t(exported->shape.size()),
                        uint8_t(type.first),
                        uint8_t(type.second),
                        1,
                        exported->shape.data(),
                        exported->strides.data(),
                        0};
  const uint64_t flags = (writable ? 0 : kReadOnly) | (copied ? kCopied : 0);
  return (versioned ? wrap<Versioned> : wrap<Unversioned>)(tensor, std::move(exported), flags);
}

template <class Managed>
py::tuple unwrap(py::capsule capsule) {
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
  std::optional<std::vector<int64_t>> strides;
  if (t.strides) strides.emplace(t.strides, t.strides + t.ndim);
  return py::make_tuple(owner, uintptr_t(t.data) + t.byte_offset, Pair(t.device_type, t.device_id),
                        std::tuple(t.type_code, t.bits, t.lanes), std::vector<int64_t>(t.shape, t.shape + t.ndim),
                        strides, writable);
}

py::tuple import_dlpack(py::capsule capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Versioned::kName)) return unwrap<Versioned>(capsule);
  if (PyCapsule_IsValid(capsule.ptr(), Unversioned::kName)) return unwrap<Unversioned>(capsule);
  throw py::buffer_error("__dlpack__ did not return an unused DLPack capsule");
}

const ops::ItemType* common_item(const DLTensor& t) {
  if (t.type_code == kUnsigned && t.bits == 8) return &ops::kByteItem;
  if (t.type_code == kBfloat && t.bits == 16) return &ops::item_type(DType::kBf16);
  if (t.type_code == kFloat && t.bits <= 32) return &ops::item_type(t.bits == 16 ? DType::kFp16 : DType::kFp32);
  return nullptr;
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
  const ops::ItemType* const item = common_item(t);
  // A view of freed storage has only its offset for an address, and the adapter can tell whether a low one is that.
  const bool has_memory = reinterpret_cast<uintptr_t>(t.data) >> 40;
  if (!item || !has_memory || (t.device_type != kCpuDevice && t.device_type != kCudaDevice)) return std::nullopt;
  ops::Dims strides(t.strides, t.strides + t.ndim);
  for (int axis = 0; axis < t.ndim; ++axis) strides[axis] *= item->bytes;
  return View({t.data + t.byte_offset, item, ops::Dims(t.shape, t.shape + t.ndim), strides,
               t.device_type == kCpuDevice ? ops::kCpu : t.device_id, true, &library_, array.ptr()});
}

void bind_dlpack(py::module_& module) {
  module.def("export_dlpack", export_dlpack);
  module.def("import_dlpack", import_dlpack);
#ifdef MIXPREC_WITH_CUDA
  module.def("device_of", [](Address address) { return cuda::device_of(pointer(address)); }, WithoutGil());
#endif
}

}  // namespace mixprec::bindings
