#include "cuda/runtime/context.hpp"

#include <map>

#include "cuda/runtime/driver.hpp"

namespace mixprec::cuda {
namespace {

// The driver and the runtime number their errors alike.
void check_driver(CUresult status, const char* doing) { check(cudaError_t(status), doing); }

CUcontext current_handle() {
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext handle = nullptr;
  get_current(&handle);  // It fails before the driver has started, when there is no context.
  return handle;
}

CUresult make_current(CUcontext handle) {
  static const auto set_current = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  return set_current(handle);
}

// cuStreamGetCtx may be asked about a stream that is being captured, which cuStreamGetDevice and cuStreamGetId may not.
CUcontext handle_of(Stream stream) {
  if (!stream.handle || stream.handle == cudaStreamLegacy || stream.handle == cudaStreamPerThread)
    return current_handle();
  static const auto get_context = driver_function<PFN_cuStreamGetCtx_v9020>("cuStreamGetCtx");
  CUcontext handle;
  check_driver(get_context(stream.handle, &handle), "asking for a stream's context");
  return handle;
}

// Null while the primary context is not running, unless `start` is set.
const Context* find_primary(int device, bool start) {
  thread_local std::map<int, Context> known;
  if (const auto found = known.find(device); found != known.end()) return &found->second;
  static const auto get_state = driver_function<PFN_cuDevicePrimaryCtxGetState_v7000>("cuDevicePrimaryCtxGetState");
  static const auto retain = driver_function<PFN_cuDevicePrimaryCtxRetain_v7000>("cuDevicePrimaryCtxRetain");
  Context primary{nullptr, 0, device, device_info(device).sms};
  unsigned flags;
  int is_running;
  check_driver(get_state(device, &flags, &is_running), "asking for the primary context");
  if (!is_running && !start) return nullptr;
  check_driver(retain(&primary.handle, device), "starting the primary context");
  return &(known[device] = primary);
}

int count_sms(CUcontext handle, int device) {
  static const auto get_resource = [] {
    void* function = nullptr;
    driver_function<PFN_cuGetProcAddress_v12000>("cuGetProcAddress")("cuCtxGetDevResource", &function, 12040, 0,
                                                                     nullptr);
    return reinterpret_cast<PFN_cuCtxGetDevResource_v12040>(function);
  }();
  if (!get_resource) return device_info(device).sms;  // This driver has no green contexts.
  CUdevResource resource{};
  check_driver(get_resource(handle, &resource, CU_DEV_RESOURCE_TYPE_SM), "counting a context's SMs");
  return resource.sm.smCount;
}

}  // namespace

Context context_of(Stream stream) {
  const CUcontext handle = handle_of(stream);
  if (const Context* primary = find_primary(stream.device, false); primary && primary->handle == handle)
    return *primary;
  static const auto get_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  unsigned long long id;
  check_driver(get_id(handle, &id), "asking for a stream's context");
  return {handle, id, stream.device, count_sms(handle, stream.device)};
}

Context primary_context(int device) { return *find_primary(device, true); }

bool is_primary(const Context& context) {
  const Context* primary = find_primary(context.device, false);
  return primary && primary->handle == context.handle;
}

std::optional<int> device_of(const void* address) {
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, address), "asking where an array is");
  if (attributes.type == cudaMemoryTypeUnregistered) return std::nullopt;
  return attributes.device;
}

ContextGuard::ContextGuard(const Context& context) : previous_(current_handle()) {
  check_driver(make_current(context.handle), "selecting a context");
}

ContextGuard::~ContextGuard() { make_current(previous_); }

// A context of the right device stays current, whether or not it is the primary one. A thread with no context gets the
// primary one, which the driver's tensor-map call needs. The destructor restores the context and not the device,
// because selecting a device would lose a green context, and would start a context on a device that the caller has
// never used.
DeviceGuard::DeviceGuard(int device) {
  const bool is_selected = current_device() == device;
  const CUcontext previous = current_handle();
  if (is_selected && previous) return;
  check(cudaSetDevice(device), "selecting the device");
  if (!is_selected) restore_ = [previous] { make_current(previous); };
}

DeviceGuard::~DeviceGuard() {
  if (restore_) restore_();
}

}  // namespace mixprec::cuda
