#include "cuda/runtime/runtime.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "cuda/runtime/check.hpp"
#include "cuda/runtime/fork_safe_mutex.hpp"
#include "cuda/runtime/ordering.hpp"

namespace mixprec::cuda {
namespace {

using Flag = std::shared_ptr<std::atomic<bool>>;

ForkSafeMutex devices_mutex, pinned_mutex;
// It is never destroyed, since a daemon thread may read it while the process exits.
auto& devices = *new std::map<int, DeviceInfo>;

// Runs on a driver thread, where neither CUDA nor Python may be called.
void raise_flag(void* flag) { **std::unique_ptr<Flag>(static_cast<Flag*>(flag)) = true; }

}  // namespace

int device_count(std::string& reason) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  cudaGetLastError();
  reason = cudaGetErrorString(status);
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) reason = "no NVIDIA driver is installed";
  return 0;
}

int current_device() {
  int device;
  check(cudaGetDevice(&device), "asking for the current device");
  return device;
}

const DeviceInfo& device_info(int device) {
  const std::lock_guard lock(devices_mutex);
  if (const auto found = devices.find(device); found != devices.end()) return found->second;
  cudaDeviceProp p;
  check(cudaGetDeviceProperties(&p, device), "reading the device's properties");
  return devices[device] = {p.name, 10 * p.major + p.minor, p.multiProcessorCount, int(p.sharedMemPerMultiprocessor),
                            int64_t(p.totalGlobalMem)};
}

void upload(void* target, const void* source, int64_t bytes, Stream stream) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream.handle), "copying to the device");
  // Pageable memory has been staged by now; pinned memory is read when the stream gets there.
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, source), "copying to the device");
  if (attributes.type != cudaMemoryTypeUnregistered)
    check(cudaStreamSynchronize(stream.handle), "copying to the device");
}

void download(void* target, const void* source, int64_t bytes, Stream stream) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, stream.handle), "copying to the host");
  check(cudaStreamSynchronize(stream.handle), "copying to the host");
}

void fill_zero(void* target, int64_t bytes, Stream stream) {
  check(cudaMemsetAsync(target, 0, bytes, stream.handle), "clearing device memory");
}

// A wait covers only the current context, but the primary context's covers the green ones too.
void synchronize_device() {
  check(cudaDeviceSynchronize(), "waiting for the device");
  const int device = current_device();
  if (is_primary(context_of({device, cudaStreamLegacy}))) return;
  const ContextGuard guard(primary_context(device));
  check(cudaDeviceSynchronize(), "waiting for the device");
}

void order_streams(Stream earlier, Stream later) {
  cudaEvent_t event;
  {
    const ContextGuard guard(context_for_events(earlier));
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "ordering two streams");
  }
  const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, earlier.handle), "ordering two streams");
  check(cudaStreamWaitEvent(later.handle, event), "ordering two streams");
}

bool is_capturing(Stream stream) {
  if (is_legacy(stream)) return false;
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream.handle, &status), "asking whether the stream is being captured");
  return status != cudaStreamCaptureStatusNone;
}

Flag watch(Stream stream) {
  const Flag flag = std::make_shared<std::atomic<bool>>(false);
  if (is_legacy(stream) && legacy_stream_is_barred()) return nullptr;
  if (!is_capturing(stream)) {
    check(cudaLaunchHostFunc(stream.handle, raise_flag, new Flag(flag)), "watching a stream");
    return flag;
  }
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  cudaUserObject_t object;
  check(cudaStreamGetCaptureInfo(stream.handle, &status, nullptr, &graph), "watching a graph");
  check(cudaUserObjectCreate(&object, new Flag(flag), raise_flag, 1, cudaUserObjectNoDestructorSync),
        "watching a graph");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "watching a graph");
  return flag;
}

void* allocate_pinned(int bytes) {
  constexpr int kSlabBytes = 1 << 16;
  static char* slab = nullptr;
  static int used = kSlabBytes;
  const std::lock_guard lock(pinned_mutex);
  if (used + bytes > kSlabBytes) {
    const RelaxedCaptureMode relaxed;
    const ContextGuard guard(primary_context(current_device()));  // Any other may be destroyed, with its memory.
    check(cudaHostAlloc(&slab, kSlabBytes, cudaHostAllocPortable | cudaHostAllocMapped), "allocating pinned memory");
    used = 0;
  }
  return slab + std::exchange(used, used + bytes);
}

}  // namespace mixprec::cuda
