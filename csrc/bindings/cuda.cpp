// What exists only in a CUDA build.
#include "cuda/cuda.hpp"

#include "bindings/casters.hpp"
#include "cuda/runtime/ordering.hpp"

namespace mixprec::bindings {
namespace {

// Binds `function`, which takes the stream first, to run on the stream's device.
template <class Result, class... Arguments>
void def_on_device(py::module_& module, const char* name, Result (*function)(cuda::Stream, Arguments...)) {
  module.def(
      name,
      [function](cuda::Stream stream, Arguments... arguments) {
        const cuda::DeviceGuard guard(stream.device);
        return function(stream, arguments...);
      },
      WithoutGil());
}

struct Allocation {
  Allocation(int device, int64_t bytes) : device(device), data(cuda::allocate(bytes, device)) {}
  Allocation(int device, int64_t bytes, Address source)
      : device(device), data(cuda::allocate_filled(pointer(source), bytes, device)) {}
  Allocation(const Allocation&) = delete;
  ~Allocation() { cuda::release(data, device); }

  const int device;
  void* const data;
};

}  // namespace

void bind_cuda(py::module_& module) {
  using cuda::Stream;
  module.def(
      "device_count",
      [] {
        std::string reason;
        const int count = cuda::device_count(reason);
        return std::pair(count, reason);
      },
      WithoutGil());
  module.def("current_device", cuda::current_device);
  module.def("device_info", [](int device) {
    const cuda::DeviceInfo& info = cuda::device_info(device);
    return std::tuple(info.name, info.capability, info.sms);
  });

  py::class_<Allocation>(module, "Allocation")
      .def(py::init<int, int64_t>())
      .def(py::init<int, int64_t, Address>())
      .def_property_readonly("pointer", [](const Allocation& allocation) { return uintptr_t(allocation.data); });

  py::class_<cuda::Event>(module, "Event")
      .def(py::init<int>())
      .def("record", &cuda::Event::record, WithoutGil())
      .def("block", &cuda::Event::block, WithoutGil())
      .def_property_readonly("done", &cuda::Event::done);

  def_on_device(
      module, "order_streams", +[](Stream earlier, Address later) {
        cuda::order_streams(earlier, {earlier.device, pointer<CUstream_st>(later)});
      });
  def_on_device(module, "is_capturing", +[](Stream stream) { return cuda::is_capturing(stream); });
  def_on_device(
      module, "copy_from_peer", +[](Stream stream, Address target, Address source, int source_device, int64_t bytes) {
        cuda::copy_from_peer(pointer(target), pointer(source), source_device, bytes, stream);
      });
  def_on_device(
      module, "upload", +[](Stream stream, Address target, Address source, int64_t bytes) {
        const cuda::RelaxedCaptureMode relaxed;
        cuda::upload(pointer(target), pointer(source), bytes, stream);
      });
  def_on_device(
      module, "download", +[](Stream stream, Address target, Address source, int64_t bytes) {
        const cuda::RelaxedCaptureMode relaxed;
        cuda::download(pointer(target), pointer(source), bytes, stream);
      });
  def_on_device(
      module, "fill_zero",
      +[](Stream stream, Address target, int64_t bytes) { cuda::fill_zero(pointer(target), bytes, stream); });
  bind_plans(module);
  bind_tuning(module);
}

}  // namespace mixprec::bindings
